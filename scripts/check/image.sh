#!/bin/sh
# Builds the Dockerfile with no container engine and no image registry, and runs sessions from the
# image's files. The base images are made here: a minimal Debian, which BASE_ROOT may name if you have
# one, and the same with this machine's Rust toolchain. Cargo's target directory serves as the cache.
set -eu

cd "$(dirname "$0")/../.."
# shellcheck source=scripts/check/common.sh
. scripts/check/common.sh

buildah() {
    command buildah --root "$scratch/images" --runroot "$scratch/run" --storage-driver vfs "$@"
}

# make_base NAME [BUILDAH_CONFIG_OPTION...]
make_base() {
    name=$1
    shift
    container=$(buildah from scratch)
    cp -a "$base_root/." "$(buildah mount "$container")"
    buildah config "$@" "$container"
    buildah commit --quiet --rm "$container" "$name" >/dev/null
}

base_root=${BASE_ROOT:-$scratch/debian}
[ -n "${BASE_ROOT:-}" ] || debootstrap --variant=minbase bookworm "$base_root" >/dev/null
toolchain=$(rustc --print sysroot)
cargo_home=${CARGO_HOME:-$HOME/.cargo}
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
system_path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
mkdir -p "$target"
cargo fetch --locked --quiet
make_base runtime --env "PATH=$system_path"
make_base build --env "PATH=$toolchain/bin:$system_path" --env "CARGO_HOME=$cargo_home" \
    --env "CARGO_TARGET_DIR=$target" --env "CARGO_BUILD_JOBS=${CARGO_BUILD_JOBS:-default}" \
    --env "DIST_PROFILE=${DIST_PROFILE:-release}"

buildah build --isolation chroot --pull-never --tag execd \
    --build-arg BUILD_IMAGE=localhost/build --build-arg RUNTIME_IMAGE=localhost/runtime \
    --volume "$toolchain:$toolchain:ro" --volume "$cargo_home:$cargo_home" --volume "$target:$target" .
image=$(buildah mount "$(buildah from --pull-never localhost/execd)")
# setting FILTER: prints part of the image's configuration.
setting() {
    buildah inspect --type image localhost/execd | jq -r ".OCIv1.config | $1"
}
defaults=$(setting '"--chdir \(.WorkingDir)", (.Env[] | "--setenv \(sub("="; " "))")')
entrypoint=$(setting '.Entrypoint[]')

# The pod's capabilities and arguments are the manifest's.
manifest=deploy/kubernetes/execd.yaml
capabilities=$(sed -n 's/^ *- \([A-Z_]*\)$/\1/p' "$manifest")
arguments=$(sed -n 's/^ *args: \[\(.*\)\]/\1/p' "$manifest" | tr -d ,)
# shellcheck disable=SC2086 # Lists of words.
CHECK_PRIVATE_NETWORK=1 CHECK_COMMAND="EXECD_ACCESS_TOKEN=check-token execctl ls -q" job_in_container \
    "the image, as a pod" "$image" "$capabilities" $defaults $entrypoint $arguments
# shellcheck disable=SC2086 # Lists of words.
CHECK_COMMAND="/execd-ebpf --version" job_in_container "the image, with the command that Docker appends" \
    "$image" "$capabilities" $defaults $entrypoint tail -f /dev/null

make_busybox_root "$scratch/root"
bwrap --bind "$image" / --bind "$scratch/root/opt/opensandbox" /opt/opensandbox --chdir "$(setting .WorkingDir)" \
    /bin/sh -c 'cp ./execd ./bootstrap.sh /opt/opensandbox && chmod +x /opt/opensandbox/*'
job_in_sandbox "the image's files, copied into a sandbox that has only BusyBox" "$scratch/root"
