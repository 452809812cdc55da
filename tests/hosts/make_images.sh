#!/bin/bash
# Runs in the guest, and makes the images `base`, `pause` and `execd` in Docker.
set -eu
cd "$(mktemp -d)"

# A whole Debian would take minutes to load under emulation.
mkdir -p base/usr/{bin,lib,lib64,local/bin} base/{etc,root,run,var/tmp}
mkdir -m 1777 base/tmp
ln -s usr/{bin,lib,lib64} base
programs=(/usr/bin/{bash,busybox,bwrap})
mapfile -t libraries < <(ldd "${programs[@]}" /payload/{execd,execctl} | grep -o '[[:space:]]/[^ ]*' | tr -d ' \t' | sort -u)
cp --parents -t base "${programs[@]}" "${libraries[@]}" /etc/{passwd,group}
chroot base /bin/busybox --install -s /usr/bin
tar -C base -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/bin' - base
tar -C base -c . | docker import --change 'ENTRYPOINT ["/bin/sleep", "1000000"]' - pause

# The Dockerfile is the real one. The two scripts that it runs to compile give the binaries under test instead.
mkdir -p context/scripts/dist context/built/licenses
cp -r /payload/{execd,execctl,deploy,LICENSE} /usr/bin/bwrap context/built
echo '#!/bin/sh' | install /dev/stdin context/scripts/install-tools.sh
printf '#!/bin/sh\nmkdir /dist && mv built /dist/execd\n' | install /dev/stdin context/scripts/dist/build.sh
docker build --quiet --network none --tag execd --file /payload/Dockerfile \
    --build-arg BUILD_IMAGE=base --build-arg RUNTIME_IMAGE=base context
