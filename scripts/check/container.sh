#!/bin/sh
# container.sh ROOT CAPABILITIES [BWRAP_OPTION...] COMMAND...: a stand-in for a container engine. It runs
# COMMAND as PID 1 in ROOT, with only those capabilities and a volume for the layers. A chroot would not
# do, because execd enters mount namespaces.
set -eu

root=$1
added=$(for capability in $2; do echo "--cap-add CAP_$capability"; done)
shift 2
# shellcheck disable=SC2086 # One word for each option.
exec bwrap --bind "$root" / --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /var/lib/execd/isolation \
    --unshare-pid --unshare-uts --unshare-ipc --as-pid-1 --die-with-parent --cap-drop ALL $added \
    --clearenv --setenv PATH /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --setenv EXECD_ACCESS_TOKEN "$EXECD_ACCESS_TOKEN" --chdir / "$@"
