#!/bin/sh
# job.sh WORKSPACE COMMAND...: starts a daemon with COMMAND, and takes it through the main job (create,
# run, diff, commit, delete) over WORKSPACE, an empty directory that the daemon sees at the same path.
# Both run in a network of their own, so the usual port is free. The caller must be root.
# Optional: CHECK_ADDRESS to call, CHECK_PRIVATE_NETWORK to try one, CHECK_COMMAND to run beside the daemon.
# shellcheck disable=SC2016 # The quoted code is for the session, or jq, to expand.
set -eu

if [ "$1" != --in-own-network ]; then
    exec unshare --net "$0" --in-own-network "$@"
fi
workspace=$2
shift 2
busybox ip link set lo up

export EXECD_ACCESS_TOKEN=check-token
api=http://${CHECK_ADDRESS:-127.0.0.1}:44772/v1/isolated
log=$(mktemp)
"$@" >"$log" 2>&1 &
started=$!
trap 'kill "$started" 2>/dev/null; cat "$log" >&2; rm "$log"' EXIT

call() {
    curl --silent --show-error --fail-with-body --noproxy '*' --max-time 60 \
        --header "X-EXECD-ACCESS-TOKEN: $EXECD_ACCESS_TOKEN" "$@"
}

# expect WHAT WANTED FOUND
expect() {
    [ "$2" = "$3" ] && return
    printf '%s: expected "%s", found "%s"\n' "$1" "$2" "$3" >&2
    exit 1
}

# create FIELDS: prints the new session's URL.
create() {
    reply=$(call "$api/session" -d "{\"workspace\": {\"path\": \"$workspace\"} $1}") || expect create 201 "$reply"
    echo "$api/session/$(echo "$reply" | jq -r .session_id)"
}

# run SESSION CODE: prints the output.
run() {
    call "$1/run" -d "$(jq -n --arg code "$2" '{$code}')" | jq -j 'select(.type == "stdout").text'
}

found=$(call --retry 30 --retry-delay 1 --retry-connrefused "$api/capabilities" 2>/dev/null)
expect "isolation and commit" "true true" "$(echo "$found" | jq -r '"\(.available) \(.commit_supported)"')"

chmod 755 "$workspace"
echo old >"$workspace/edited"
echo old >"$workspace/deleted"
session=$(create "")
expect "the sandbox" "sandbox 2" "$(run "$session" 'echo "$(cat /proc/sys/kernel/hostname) $$"')"
run "$session" 'word=new; rm deleted'
expect "the shell's state" new "$(run "$session" 'echo $word | tee edited')"
expect "the workspace before the commit" old "$(cat "$workspace/edited")"
expect "the file API" new "$(call "$session/files/download?path=edited")"
expect "the diff" ".wh.deleted edited" "$(call "$session/diff" | tar -tz | sort | xargs)"
call -X POST "$session/commit" >/dev/null
expect "the workspace after the commit" "edited new" "$(ls "$workspace") $(cat "$workspace/edited")"
call -X DELETE "$session"

# Looking up a uid that has no account goes through every name service.
session=$(create ', "uid": 54321')
expect "another user" 54321 "$(run "$session" 'id -u')"
if [ -n "${CHECK_PRIVATE_NETWORK:-}" ]; then
    session=$(create ', "share_net": false')
    inside=$(run "$session" 'readlink /proc/self/ns/net')
    [ "$inside" != "$(readlink /proc/self/ns/net)" ] || inside=shared
    expect "a private network" net "${inside%:*}"
fi
if [ -n "${CHECK_COMMAND:-}" ]; then
    ending=$(call "${api%/v1/*}/command" -d "$(jq -n --arg command "$CHECK_COMMAND" '{$command}')" | jq -s last)
    expect "$CHECK_COMMAND" 0 "$(echo "$ending" | jq '.error // .exit_code')"
fi

# A container's stop signal goes to its PID 1.
if [ "$(cat "/proc/$started/comm")" = bwrap ]; then kill "$(pgrep -P "$started")"; else kill "$started"; fi
status=0
wait "$started" || status=$?
expect "the status after SIGTERM" 0 "$status"
trap 'rm "$log"' EXIT
