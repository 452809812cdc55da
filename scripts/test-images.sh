#!/bin/sh
# Builds the images that the tests and the benchmark use, as root, in the directory $1:
#   layout/              an OCI layout with the tags "debian" and "busybox"
#   NAME.tar             the same images as OCI archives
#   NAME-docker.tar      and as `docker save` writes them, named NAME:latest
set -eu

out=$(realpath -m "$1")
rm -rf "${out:?}"/*
mkdir -p "$out"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# pack NAME: makes a one-layer image of the directory NAME.
pack() {
    tar --numeric-owner --xattrs -C "$1" -cf layer.tar .
    umoci new --image "$out/layout:$1"
    umoci raw add-layer --image "$out/layout:$1" layer.tar
    umoci config --image "$out/layout:$1" --config.env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    skopeo copy --quiet "oci:$out/layout:$1" "oci-archive:$out/$1.tar:$1"
    skopeo copy --quiet "oci:$out/layout:$1" "docker-archive:$out/$1-docker.tar:$1:latest"
}

umoci init --layout "$out/layout"

apt-get download -qq busybox-static 2>/dev/null || { apt-get update -qq && apt-get download -qq busybox-static; }
dpkg-deb -x busybox-static_*.deb package
mkdir -p busybox/bin busybox/etc busybox/root busybox/home/user
mkdir -m 1777 busybox/tmp
find package -type f -path '*/bin/busybox' -exec cp {} busybox/bin ';'
for applet in $(busybox/bin/busybox --list); do
    [ "$applet" = busybox ] || ln busybox/bin/busybox "busybox/bin/$applet"
done
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n' >busybox/etc/passwd
printf 'root:x:0:\nuser:x:1000:\n' >busybox/etc/group
chown 1000:1000 busybox/home/user
pack busybox

# It mounts /proc while it works, which must not outlast an interrupted run.
unshare --mount debootstrap --variant=minbase --include=ca-certificates,curl,git,procps,python3,python3-venv,sudo \
    bookworm debian >debootstrap.log || { tail debootstrap.log >&2 && exit 1; }
rm -rf debian/var/cache/apt/archives/*.deb debian/var/lib/apt/lists/*_* debian/dev/*
pack debian

chmod -R a+rX "$out"
touch "$out/built"
