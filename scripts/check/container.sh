#!/bin/sh
# container.sh ROOT CAPABILITIES [BWRAP_OPTION...] COMMAND...: a stand-in for a container engine. It runs
# COMMAND as PID 1 in ROOT, with only those capabilities and a volume for the layers. A chroot would not
# do, because execd enters mount namespaces.
set -eu

root=$1
kept=$(for capability in $2; do printf ',+%s' "$capability"; done | tr '[:upper:]' '[:lower:]')
shift 2
exec setpriv --inh-caps -all --bounding-set "-all$kept" \
    bwrap --bind "$root" / --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /var/lib/execd/isolation \
    --unshare-pid --unshare-uts --unshare-ipc --as-pid-1 --die-with-parent \
    --clearenv --setenv PATH /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --setenv EXECD_ACCESS_TOKEN "$EXECD_ACCESS_TOKEN" --chdir / "$@"
