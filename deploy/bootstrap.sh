#!/bin/sh
# Starts execd and a sandbox's workload: bootstrap.sh [-c TEXT | PROGRAM [ARGUMENT...]]
# It runs in any image, so it keeps to POSIX and treats every other tool as optional.
# There is no `set -eu`, because the pre-script runs in this shell and may not expect it.

install_directory=/opt/opensandbox
egress_ca=$install_directory/mitmproxy-ca-cert.pem
egress_ca_name=opensandbox-egress
egress_ca_wait_seconds=300

warn() {
    printf 'bootstrap: %s\n' "$*" >&2
}

has() {
    command -v "$1" >/dev/null 2>&1
}

is_true() {
    case $1 in
    1 | [Tt][Rr][Uu][Ee] | [Yy][Ee][Ss] | [Oo][Nn]) return 0 ;;
    *) return 1 ;;
    esac
}

as_root() {
    if [ "$(id -u)" != 0 ] && has sudo; then sudo -n "$@"; else "$@"; fi
}

# The egress sidecar writes the file once it has started, and may be caught halfway.
wait_for_egress_ca() {
    seconds_waited=0
    until grep -qs 'END CERTIFICATE' "$egress_ca"; do
        [ "$seconds_waited" -lt "$egress_ca_wait_seconds" ] || return 1
        seconds_waited=$((seconds_waited + 1))
        sleep 1
    done
}

trust_in_system_store() {
    if has update-ca-certificates; then
        set -- /usr/local/share/ca-certificates update-ca-certificates
    elif has update-ca-trust; then
        set -- /etc/pki/ca-trust/source/anchors update-ca-trust
    else
        return 1
    fi
    as_root mkdir -p "$1" && as_root cp "$egress_ca" "$1/$egress_ca_name.crt" && as_root "$2"
}

# Chromium reads this one.
trust_in_nss_store() {
    has certutil || return 0
    set -- "$HOME/.pki/nssdb"
    mkdir -p "$1" || return
    [ -f "$1/cert9.db" ] || certutil -d "sql:$1" -N --empty-password || return
    certutil -d "sql:$1" -D -n "$egress_ca_name"
    certutil -d "sql:$1" -A -n "$egress_ca_name" -t C,, -i "$egress_ca"
}

# trust_in_jdk KEYTOOL STORE
trust_in_jdk() {
    set -- "$1" -keystore "$2" -storepass changeit -alias "$egress_ca_name"
    as_root "$@" -delete
    as_root "$@" -importcert -noprompt -file "$egress_ca"
}

trust_in_jdk_stores() {
    jdk_status=0
    java_on_path=$(readlink -f "$(command -v java)")
    for jdk in "$JAVA_HOME" "${java_on_path%/bin/java}" /usr/lib/jvm/* /usr/java/* /opt/java/* /opt/jdk*; do
        for jdk_store in "$jdk/lib/security/cacerts" "$jdk/jre/lib/security/cacerts"; do
            if [ -n "$jdk" ] && [ -x "$jdk/bin/keytool" ] && [ -f "$jdk_store" ]; then
                trust_in_jdk "$jdk/bin/keytool" "$jdk_store" || jdk_status=1
            fi
        done
    done
    return "$jdk_status"
}

# Prints the public roots, which the variables below replace rather than add to.
public_roots() {
    for roots in "$SSL_CERT_FILE" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt \
        /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem; do
        if [ "$roots" != "$merged_roots" ] && [ -s "$roots" ]; then
            cat "$roots"
            return
        fi
    done
    roots=$(python3 -m certifi 2>/dev/null) && cat "$roots"
}

trust_egress_ca() {
    if ! wait_for_egress_ca; then
        warn "$egress_ca did not appear in $egress_ca_wait_seconds s; intercepted HTTPS will fail"
        return
    fi
    trust_in_system_store </dev/null >/dev/null 2>&1 || warn "cannot add $egress_ca to the system's store"
    trust_in_nss_store </dev/null >/dev/null 2>&1 || warn "cannot add $egress_ca to the NSS store"
    trust_in_jdk_stores </dev/null >/dev/null 2>&1 || warn "cannot add $egress_ca to every JDK's store"
    export NODE_EXTRA_CA_CERTS="$egress_ca"
    merged_roots=$install_directory/merged-ca-certificates.pem
    if (public_roots; echo; cat "$egress_ca") >"$merged_roots"; then
        export REQUESTS_CA_BUNDLE="$merged_roots" SSL_CERT_FILE="$merged_roots"
    else
        warn "cannot write $merged_roots"
    fi
}

workload_shell() {
    if [ -n "$BOOTSTRAP_SHELL" ]; then
        printf '%s\n' "$BOOTSTRAP_SHELL"
    else
        command -v bash || command -v sh || echo /bin/sh
    fi
}

# stop PID: a shell starts background jobs with INT ignored, so both signals go on as TERM.
stop() {
    kill -TERM "$1" 2>/dev/null
    wait "$1" 2>/dev/null
}

has_hooks() {
    [ -n "$OPENSANDBOX_LIFECYCLE$EXECD_LIFECYCLE_CONFIG" ] || [ -e "$HOME/.execd/lifecycle.toml" ]
}

# The daemon sends USR1 once preStart has succeeded, which ends the wait at once. It exits if that hook fails.
wait_for_pre_start() {
    while [ -z "$is_ready" ]; do
        if ! kill -0 "$daemon_pid" 2>/dev/null; then
            warn "the daemon has exited, so the workload does not start"
            exit 1
        fi
        sleep 1 >/dev/null 2>&1 &
        wait "$!"
    done
    trap - USR1
}

# The kernel gives PID 1 only the signals that it handles.
trap 'exit 0' TERM INT

if is_true "$OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT"; then
    trust_egress_ca
fi

export EXECD_HOST="${EXECD_HOST:-0.0.0.0}" EXECD_ENVS="${EXECD_ENVS:-$install_directory/.env}"
(mkdir -p "$(dirname "$EXECD_ENVS")" && : >>"$EXECD_ENVS") 2>/dev/null || warn "cannot create $EXECD_ENVS"

if [ -f "$EXECD_BOOTSTRAP_PRE_SCRIPT" ] && [ -r "$EXECD_BOOTSTRAP_PRE_SCRIPT" ]; then
    # Without a slash, `.` would search PATH.
    case $EXECD_BOOTSTRAP_PRE_SCRIPT in
    */*) pre_script=$EXECD_BOOTSTRAP_PRE_SCRIPT ;;
    *) pre_script=./$EXECD_BOOTSTRAP_PRE_SCRIPT ;;
    esac
    # shellcheck source=/dev/null
    . "$pre_script"
    set +eu
elif [ -n "$EXECD_BOOTSTRAP_PRE_SCRIPT" ]; then
    warn "cannot read $EXECD_BOOTSTRAP_PRE_SCRIPT, so it is skipped"
fi

if [ -n "$BOOTSTRAP_CMD" ]; then
    set -- "$(workload_shell)" -c "$BOOTSTRAP_CMD"
elif [ "$1" = -c ]; then
    shift
    IFS=' '
    case $1 in
    # Code that reads its parameters takes the other words as those.
    *\$[0-9@*#]* | *\$\{[0-9@*#]*) set -- "$(workload_shell)" -c "$@" ;;
    *) set -- "$(workload_shell)" -c "$*" ;;
    esac
elif [ $# = 0 ]; then
    set -- "$(workload_shell)"
fi

EXECD=${EXECD:-$install_directory/execd}
if ! [ -x "$(command -v "$EXECD")" ]; then
    warn "cannot run the daemon at $EXECD; set EXECD to its path"
    exit 127
fi
if is_true "$EXECD_INIT"; then
    exec "$EXECD" --init -- "$@"
fi

# A child that is forked under a trap can miss a signal that comes before its exec.
trap - TERM INT
if has_hooks; then
    is_ready=
    trap 'is_ready=1' USR1
    "$EXECD" --notify-pid "$$" &
else
    is_ready=1
    "$EXECD" &
fi
daemon_pid=$!
unset EXECD_ACCESS_TOKEN OPENSANDBOX_LIFECYCLE EXECD_LIFECYCLE_CONFIG EXECD_RUNTIME_INIT EXECD_INIT_AUTH
# $! is the workload, once there is one. The API stays up while that stops.
trap 'trap "" TERM INT; stop "$!"; stop "$daemon_pid"; exit 0' TERM INT
wait_for_pre_start
# A background job would otherwise read /dev/null.
{ "$@" <&3 3<&- & } 3<&0
wait "$!"
workload_status=$?
trap '' TERM INT
stop "$daemon_pid"
exit "$workload_status"
