#!/bin/sh
# Builds the static binaries. Leaves in DIRECTORY the release archive and, in `execd/`, its content.
# Cargo's own variables apply, and DIST_PROFILE=dev gives a quick, unoptimised build.
# DIST_ARCH=aarch64 builds for that processor, with Debian's cross compiler if this host has another.
set -eu

mkdir -p "${1:?usage: build.sh DIRECTORY}"
output=$(realpath "$1")
cd "$(dirname "$0")/../.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
profile=${DIST_PROFILE:-release}
arch=${DIST_ARCH:-$(uname -m)}
case $arch in
"$(uname -m)" | aarch64) ;;
*) echo "DIST_ARCH must be aarch64 or this host's own, not $arch" >&2 && exit 1 ;;
esac
cc=${CC:-cc}
strip='strip'
if [ "$arch" = aarch64 ]; then
    export CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
    # Position-independent crates would overflow the small offset table that the static glibc needs.
    export RUSTFLAGS="${RUSTFLAGS:-} -C relocation-model=static"
    target=$target/$CARGO_BUILD_TARGET
fi
if [ "$arch" != "$(uname -m)" ]; then
    cc=aarch64-linux-gnu-gcc
    strip=aarch64-linux-gnu-strip
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$cc
    [ -d "$(rustc --print target-libdir --target "$CARGO_BUILD_TARGET")" ] || rustup target add "$CARGO_BUILD_TARGET"
fi
if [ "$profile" = dev ]; then built=$target/debug; else built=$target/$profile; fi
content=$output/execd

CC=$cc scripts/dist/bubblewrap.sh "$target/bubblewrap"
# The name follows the source, so that cargo links again exactly when that changes.
nss=$target/builtin-nss-$(sha256sum <scripts/dist/builtin-nss.c | cut -c-16).o
"$cc" -O2 -fPIE -c -o "$nss" scripts/dist/builtin-nss.c

rm -rf "$content" "$output"/execd-*.tar.gz*
mkdir -p "$content/licenses"
# execd embeds execd-init, so that comes first.
for program in execd-init execd execctl; do
    # Only the last step is static, so the dependencies are shared with ordinary builds.
    EMBED_BWRAP=$target/bubblewrap/bwrap EMBED_INIT=$content/execd-init \
        cargo rustc --locked --profile "$profile" --features audit --bin "$program" -- \
        --cfg embed_init -C target-feature=+crt-static -C "link-args=$nss -l:libc.a"
    if readelf --program-headers --dynamic "$built/$program" | grep -E 'INTERP|NEEDED'; then
        echo "$program is not static" >&2
        exit 1
    fi
    install -s --strip-program "$strip" "$built/$program" "$content"
done
rm "$content/execd-init"

# For hosts that forbid running programs from memory.
cp "$target/bubblewrap/bwrap" "$content"
cp -R README.md CHANGELOG.md LICENSE conf/*.yaml deploy docs "$content"
CC=$cc scripts/dist/licenses.sh "$target/bubblewrap" "$content/licenses"

name=execd-$(cargo pkgid --locked | sed 's/.*[#@]//')-$arch-linux.tar.gz
cd "$output"
tar --sort=name --owner=0 --group=0 --numeric-owner -czf "$name" execd
sha256sum "$name" >"$name.sha256"
echo "$output/$name"
