#!/bin/sh
# Gathers the licences of all that the static binaries contain.
set -eu

bubblewrap=${1:?usage: licenses.sh BUBBLEWRAP_DIRECTORY OUTPUT_DIRECTORY}
output=${2:?usage: licenses.sh BUBBLEWRAP_DIRECTORY OUTPUT_DIRECTORY}

cp "$bubblewrap/COPYING" "$output/LGPL-2.1.txt"
cp "$bubblewrap"/bubblewrap-*.tar.xz "$output"
for package in libc6 libcap2; do
    cp "/usr/share/doc/$package/copyright" "$output/$package.txt" ||
        echo "Add the licence notice of $package before you distribute this build" >&2
done

crates=$(cargo tree --locked --features audit --edges normal,no-proc-macro --prefix none --format '{p} {l}')
# The workspace's own crates show a path.
echo "$crates" | sed -e '/ (\//d' -e 's/ (\*)$//' | sort -u | while read -r crate version terms; do
    printf '\n======== %s %s: %s\n\n' "$crate" "$version" "$terms"
    find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-${version#v}" -maxdepth 1 -type f \
        \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
done >"$output/crates.txt"

# Neither is asked for its version, since they may be for another processor.
bubblewrap_version=$(basename "$bubblewrap"/bubblewrap-*.tar.xz .tar.xz | cut -d- -f2)
glibc_version=$(echo __GLIBC__ __GLIBC_MINOR__ | "${CC:-cc}" -E -P -include features.h - | tail -n 1 | tr ' ' .)

cat >"$output/NOTICE" <<END
execd is licensed under Apache-2.0. Its static binaries also contain:

- bubblewrap $bubblewrap_version, copyright Alexander Larsson and others, under the LGPL
  (LGPL-2.1.txt). It is unchanged, runs as a separate program, and its source is in this directory.
  To use another build of it, pass --bwrap-path.
- The GNU C Library (glibc $glibc_version), under the LGPL (libc6.txt). To link another build
  of it, run "make dist" in execd's source.
- libcap, inside bubblewrap (libcap2.txt).
- Rust's standard library, under MIT or Apache-2.0, and the crates in crates.txt.
END
