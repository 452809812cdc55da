#!/bin/sh
# Installs the system packages that a job needs, if any is missing: "build", "test", "dist" (the
# release archive) or "check" (of the archive and the image).
set -eu

missing=
# need PACKAGE COMMAND...: the package is missing unless the command succeeds.
need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

need build-essential command -v cc
need bubblewrap command -v bwrap
command -v cargo >/dev/null || need curl command -v curl
if [ "$1" = test ]; then
    need python3 test -x /usr/bin/python3
    need python3-venv python3 -c 'import ensurepip'
    need acl command -v setfacl
    need attr command -v getfattr
    need btrfs-progs command -v mkfs.btrfs
    need xfsprogs command -v mkfs.xfs
    need python3-fusepy /usr/bin/python3 -c 'import fusepy'
    need busybox command -v busybox
    need clang command -v clang
    need curl command -v curl
    need dash command -v dash
    need debootstrap test -x /usr/sbin/debootstrap
    need docker-registry command -v docker-registry
    need dpkg-dev command -v dpkg-scanpackages
    need gdb command -v gdb
    need git test -x /usr/bin/git
    need iproute2 command -v ss
    need libnss3-tools command -v certutil
    need ca-certificates test -x /usr/sbin/update-ca-certificates
    need npm command -v npm
    # Unlike mariadb-server, this package has no service to start.
    need mariadb-server-core test -x /usr/sbin/mariadbd
    need openssh-client command -v ssh
    need openssl command -v openssl
    need procps command -v pgrep
    need python3-pip-whl ls /usr/share/python-wheels/pip-*.whl
    need shellcheck command -v shellcheck
    need skopeo command -v skopeo
    need systemd command -v systemd-analyze
    need strace command -v strace
    need uidmap command -v newuidmap
    need umoci command -v umoci
    need vim command -v vim
elif [ "$1" = bench ]; then
    need iproute2 command -v ip
    need docker-registry command -v docker-registry
    need podman command -v podman
    need umoci command -v umoci
    need rsync command -v rsync
    need runc test -x /usr/sbin/runc
elif [ "$1" = dist ]; then
    need clang command -v clang
    need curl command -v curl
    need libcap-dev test -f /usr/include/sys/capability.h
    need xz-utils command -v xz
    if [ "${DIST_ARCH:-}" = aarch64 ] && [ "$(uname -m)" != aarch64 ]; then
        need gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
        need libc6-dev-arm64-cross test -f /usr/aarch64-linux-gnu/lib/libc.a
    fi
elif [ "$1" = check ]; then
    need buildah command -v buildah
    need busybox command -v busybox
    need curl command -v curl
    need debootstrap test -x /usr/sbin/debootstrap
    need git command -v git
    need jq command -v jq
    need procps command -v pgrep
fi

if [ -n "$missing" ]; then
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalents of these Debian packages, then try again:$missing" >&2
        exit 1
    fi
    as_root=
    [ "$(id -u)" = 0 ] || as_root=sudo
    $as_root apt-get update -qq
    # shellcheck disable=SC2086 # One word for each package.
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
fi

if ! command -v cargo >/dev/null; then
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
fi
