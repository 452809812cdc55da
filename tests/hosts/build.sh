#!/bin/sh
# Builds what the virtual machines need, as root, in the directory $1, from the OCI layout $2:
#   qemu/            QEMU and its libraries, unpacked. Installing it can remove a newer qemu-utils
#   vmlinuz-VERSION  Debian's kernels
#   root.ext4        the tests' Debian image, with systemd and the kernels' modules
#   apt/             the files of that root by which engines.sh finds what it lacks
set -eu
# shellcheck source=tests/hosts/packages.sh
. "$(dirname "$0")/packages.sh"

out=$(realpath -m "$1")
layout=$(realpath "$2")
mkdir -p "$out"
rm -rf "$out/qemu" "$out"/vmlinuz-* "$out/root.ext4" "$out/apt" "$out/built"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

unpack_qemu() {
    mkdir -p host/lists/partial host/archives/partial
    set -- -qq -o "Dir::State::Lists=$scratch/host/lists" -o "Dir::Cache=$scratch/host" \
        -o APT::Sandbox::User=root -o Debug::NoLocking=true -o APT::Keep-Downloaded-Packages=true
    apt-get "$@" update
    apt-get "$@" install --download-only --reinstall --no-install-recommends -y \
        qemu-system-x86 qemu-system-common qemu-system-data seabios >/dev/null
    for package in host/archives/*.deb; do
        dpkg-deb --extract "$package" "$out/qemu"
    done
}
unpack_qemu &
qemu=$!

umoci --log error raw unpack --image "$layout:debian" root
open_archive root
download_with_dependencies btrfs-progs bubblewrap busybox iproute2 kmod systemd uidmap xfsprogs
mv guest/archives/*.deb root/tmp
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin root/usr/sbin/policy-rc.d
DEBIAN_FRONTEND=noninteractive chroot root sh -c 'dpkg --force-unsafe-io -i /tmp/*.deb && rm /tmp/*.deb' \
    >dpkg.log 2>&1 || { tail dpkg.log >&2 && exit 1; }

# The cloud kernels mount ext4 on NVMe with no initramfs.
for kernel in linux-image-cloud-amd64 linux-image-6.12-cloud-amd64; do
    package=$(guest_apt apt-cache depends "$kernel" | sed -n 's/ *Depends: //p')
    guest_apt apt-get download "$package"
    dpkg-deb --extract "$package"_*.deb "$kernel"
    release=${package#linux-image-}
    mv "$kernel/boot/vmlinuz-$release" "$out/vmlinuz-$(echo "$release" | cut -d. -f1,2)"
    mkdir -p root/usr/lib/modules
    mv "$(find "$kernel" -type d -path "*/lib/modules/$release")" root/usr/lib/modules
    chroot root depmod "$release"
done

chroot root useradd --create-home --uid 1000 --shell /bin/bash user
echo guest >root/etc/hostname
echo '127.0.0.1 localhost guest' >root/etc/hosts
: >root/etc/resolv.conf
chroot root systemd-machine-id-setup 2>/dev/null
mkdir root/payload root/data
cat >root/etc/systemd/system/agent.service <<'UNIT'
[Unit]
DefaultDependencies=no
FailureAction=poweroff-immediate
Wants=systemd-journald.service

[Service]
ExecStart=/bin/sh -ec 'modprobe -a virtio_pci virtio_blk virtio_console; mount -o ro /dev/vda /payload; exec python3 /payload/agent.py'
StandardOutput=tty
TTYPath=/dev/console
OOMPolicy=continue
TasksMax=infinity
UNIT
mkdir "$out/apt"
(cd root && cp --parents -t "$out/apt" etc/apt/sources.list usr/share/keyrings/debian-archive-keyring.gpg var/lib/dpkg/status)
mke2fs -q -t ext4 -d root "$out/root.ext4" 8G >/dev/null

wait "$qemu"
touch "$out/built"
