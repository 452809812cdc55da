#!/bin/sh
# run.sh COMMAND...: runs it, as root, with a network of only loopback and with usage reports turned off.
# Whatever it leaves running ends with it. Its temporary files are in memory, where images come and go quickly.
set -eu

export RAY_USAGE_STATS_ENABLED=0 LITELLM_LOCAL_MODEL_COST_MAP=True DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
TMPDIR=$(mktemp -d /tmp/py.XXXX)
export TMPDIR
trap 'rmdir "$TMPDIR"' EXIT
# The shell stays as PID 1, to reap orphans.
# shellcheck disable=SC2016
unshare --net --pid --fork --kill-child --mount-proc \
    sh -c 'ip link set lo up && mount -t tmpfs tmpfs "$TMPDIR" && "$@"; exit' - "$@"
