#!/bin/bash
# Usage: schemathesis.sh [OPTION of `schemathesis run`...]
# Sends generated requests to a confined debug build. Fails on a panic, a hang or an undocumented reply.
set -euo pipefail

# The requests include commands and proxy targets, so nothing but loopback may be in reach.
if [ $$ != 1 ]; then
    exec unshare --net --pid --mount-proc --fork --kill-child "$0" "$@"
fi
here=$(cd "$(dirname "$0")" && pwd)
binary=$(realpath "${CARGO_TARGET_DIR:-$here/../../target}/debug/execd")
schemathesis=${SCHEMATHESIS:-$here/../../.venv/bin/schemathesis}
busybox ip link set lo up
mount -t tmpfs scratch /var/tmp
cd /var/tmp
mkdir root

"$here/throw-away-root.sh" "$binary" root --log-format=text --log-level=error --pool-size=1 \
    --allowed-registries= >log 2>&1 &
trap 'cat log' EXIT

# A watch never ends, and schemathesis reads every reply to its end.
env -i SCHEMATHESIS_HOOKS="$here/hooks.py" PYTHONDONTWRITEBYTECODE=1 NO_COLOR=1 \
    "$schemathesis" run http://127.0.0.1:44772/openapi.json --wait-for-schema=60 \
    --checks=status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance \
    --exclude-path-regex='/watch$' --request-timeout=30 --suppress-health-check=all --warnings=off "$@"

kill -0 $!
if grep -q 'panicked\|ERROR' log; then
    echo 'THE DAEMON PANICKED' >&2
    exit 1
fi
