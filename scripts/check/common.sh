# shellcheck shell=sh
# What the checks share. They source this from the checkout's top directory.

if [ "$(id -u)" != 0 ]; then
    echo "This check makes mounts and switches users: run it as root" >&2
    exit 1
fi
checkout=$PWD
scratch=$(mktemp -d)
chmod 755 "$scratch"
trap 'rm -rf --one-file-system "$scratch"' EXIT
workspace=$scratch/workspace

# job TITLE COMMAND...
job() {
    title=$1
    shift
    rm -rf "$workspace"
    mkdir "$workspace"
    (cd "$scratch" && "$checkout/scripts/check/job.sh" "$workspace" "$@")
    echo "ok: $title"
}

# job_in_container TITLE ROOT CAPABILITIES [BWRAP_OPTION...] COMMAND...
job_in_container() {
    title=$1 root=$2 capabilities=$3
    shift 3
    # Only a daemon that listens on every address answers at this one.
    CHECK_ADDRESS=127.0.0.2 job "$title" "$checkout/scripts/check/container.sh" "$root" "$capabilities" \
        --bind "$workspace" "$workspace" "$@"
}

# make_busybox_root DIRECTORY: no C library, no /etc, no /run and no /tmp. BUSYBOX may name a static one.
make_busybox_root() {
    mkdir -p "$1/bin" "$1/opt/opensandbox"
    if [ -n "${BUSYBOX:-}" ]; then
        cp "$BUSYBOX" "$1/bin/busybox"
    else
        (cd "$scratch" && apt-get -qq -o APT::Sandbox::User=root download busybox-static)
        dpkg-deb --extract "$scratch"/busybox-static_*.deb "$scratch/busybox"
        find "$scratch/busybox" -type f -path '*/bin/busybox' -exec cp {} "$1/bin" \;
    fi
    chroot "$1" /bin/busybox --install -s /bin
}

# job_in_sandbox TITLE ROOT [BWRAP_OPTION...]: as OpenSandbox starts one, from ROOT's /opt/opensandbox.
job_in_sandbox() {
    title=$1 root=$2
    shift 2
    docker_defaults="AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP
        SETGID SETPCAP SETUID SYS_CHROOT"
    job_in_container "$title" "$root" "$docker_defaults SYS_ADMIN" --setenv OPENSANDBOX_ID check "$@" \
        /opt/opensandbox/bootstrap.sh sh -c 'trap "exit 0" TERM; tail -f /dev/null & wait'
}
