#!/bin/sh
# installed.sh ARCHIVE [CARGO_INSTALL_OPTION...]: checks that execd does its main job away from the
# checkout, both from the release archive and from `cargo install --git` of the last commit.
set -eu

archive=$(realpath "${1:?usage: installed.sh ARCHIVE [CARGO_INSTALL_OPTION...]}")
shift
cd "$(dirname "$0")/../.."
# shellcheck source=scripts/check/common.sh
. scripts/check/common.sh

# try_in DIRECTORY: the client there must run a command by itself, and commit what it wrote.
try_in() {
    rm -f "$workspace/tried"
    (cd "$workspace" && TMPDIR=$scratch "$1/execctl" try --commit -- touch tried >/dev/null)
    [ -f "$workspace/tried" ]
    echo "ok: execctl try"
}

tar -xzf "$archive" -C "$scratch"
unpacked=$scratch/execd
# It would hide a failure of the embedded one.
rm "$unpacked/bwrap"

# These modules crash a static program that loads them.
printf '%s: files systemd compat\n' passwd group >"$scratch/nsswitch.conf"
CHECK_PRIVATE_NETWORK=1 job "the archive, on this host" \
    unshare --mount sh -c 'mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$@"' - \
    "$unpacked/execd" --upper-root "$scratch/state"
try_in "$unpacked"

make_busybox_root "$scratch/root"
cp "$unpacked/execd" "$unpacked/deploy/bootstrap.sh" "$scratch/root/opt/opensandbox"
job_in_sandbox "the archive, with only BusyBox" "$scratch/root"
job_in_sandbox "the archive, with only BusyBox, as init" "$scratch/root" --setenv EXECD_INIT 1

# In a target directory that was used before, cargo takes stale builds of a git source for fresh ones.
commit=$(git rev-parse HEAD)
(cd "$scratch" && cargo install --quiet --locked --git "file://$checkout" --rev "$commit" \
    --target-dir "$scratch/target" --root "$scratch/cargo" "$@" execd)
job "cargo install" "$scratch/cargo/bin/execd" --upper-root "$scratch/state"
try_in "$scratch/cargo/bin"
