#!/bin/sh
# Builds a static bubblewrap from its release source. Leaves in DIRECTORY the program `bwrap`, its
# licence `COPYING` and the source archive. An archive that is already there is not fetched again.
# CC may be a cross compiler for aarch64.
set -eu

version=0.12.0
sha256=9760d007363e3abba7c747489910f9f82d9fca53ba3bd3282e396fa3c97a3314

mkdir -p "${1:?usage: bubblewrap.sh DIRECTORY}"
cd "$1"
archive=$PWD/bubblewrap-$version.tar.xz
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

is_pinned_source() {
    echo "$sha256  $archive" | sha256sum --check --status 2>/dev/null
}

from_upstream() {
    curl --fail --silent --show-error --location --connect-timeout 20 --output "$archive" \
        "https://github.com/containers/bubblewrap/releases/download/v$version/bubblewrap-$version.tar.xz"
}

# private_apt TYPE ARGUMENT...: apt-get in $work, over this system's Debian repositories as TYPE. It leaves
# the system's apt state alone.
private_apt() (
    cd "$work"
    mkdir -p lists/partial parts
    apt-get indextargets --no-release-info --format "$1 \$(REPO_URI) \$(RELEASE) main" |
        grep -F /debian | sort -u >sources.list
    shift
    set -- -qq -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/parts" \
        -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)" "$@"
    apt-get "$@" >/dev/null
)

# Debian's source package holds the release archive.
from_debian() {
    private_apt deb-src update &&
        private_apt deb-src source --download-only --tar-only bubblewrap &&
        cp "$work/bubblewrap_$version.orig.tar.xz" "$archive"
}

# Debian's cross compilers come without libcap. Its package is unpacked, since installing it would add
# an architecture to the whole system.
unpack_libcap() {
    set -- -o APT::Architectures=arm64 -o APT::Architecture=arm64
    private_apt deb "$@" update
    private_apt deb "$@" download libcap-dev
    dpkg-deb --extract "$work"/libcap-dev_*.deb "$libcap"
}

for fetch in from_upstream from_debian; do
    is_pinned_source || $fetch || echo "bubblewrap's source: $fetch failed" >&2
done
if ! is_pinned_source; then
    echo "Put bubblewrap $version's release archive, with the SHA-256 $sha256, at $archive" >&2
    exit 1
fi

machine=$("${CC:-cc}" -dumpmachine)
set -- -lcap
if [ "${machine%%-*}" != "$(uname -m)" ]; then
    libcap=$PWD/libcap
    [ -d "$libcap" ] || unpack_libcap
    set -- -I "$libcap/usr/include" "$libcap/usr/lib/$machine/libcap.a"
fi

tar -xf "$archive" -C "$work" --strip-components 1
# All that its Meson build would configure, without SELinux.
echo "#define PACKAGE_STRING \"bubblewrap $version\"" >"$work/config.h"
(cd "$work" && "${CC:-cc}" -O2 -s -static-pie -fstack-protector-strong -D_FORTIFY_SOURCE=2 -D_GNU_SOURCE \
    -o bwrap ./*.c "$@")
cp "$work/COPYING" .
# Cargo rebuilds the daemon whenever this file's time changes.
cmp -s "$work/bwrap" bwrap || cp "$work/bwrap" .
