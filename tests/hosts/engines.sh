#!/bin/sh
# Unpacks the container engines for a guest, as root, into $1/engines. build.sh must have filled $1, and $2 is pip.
#   usr/     Docker, containerd and the kubelet, to lie over the guest's /usr
#   python/  OpenSandbox's server and its SDK
set -eu
# shellcheck source=tests/hosts/packages.sh
. "$(dirname "$0")/packages.sh"

command -v micromamba >/dev/null || { echo 'THIS NEEDS micromamba, to fetch the kubelet' >&2 && exit 1; }
built=$(realpath "$1")
pip=$(realpath -s "$2")
out=$built/engines
rm -rf "$out"
mkdir -p "$out/usr/bin" "$out/usr/sbin" "$out/usr/lib"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

open_archive "$built/apt"
download_with_dependencies apparmor containerd containernetworking-plugins docker.io iptables
for directory in bin sbin lib; do
    ln -s "usr/$directory" "$out/$directory"
done
for package in guest/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$out"
done
for program in iptables iptables-save iptables-restore ip6tables; do
    ln -s xtables-nft-multi "$out/usr/sbin/$program"
done

micromamba create --quiet --yes --no-deps --prefix "$scratch/kubernetes" --channel conda-forge kubernetes-node=1.34
cp kubernetes/bin/kubelet "$out/usr/bin"

# redis needs async-timeout on the guest's Python, but pip asks its own version.
"$pip" install --quiet --target "$out/python" --python-version 3.11 --only-binary :all: \
    opensandbox-server==1.1.1 opensandbox==1.2.1 async-timeout
touch "$out/built"
