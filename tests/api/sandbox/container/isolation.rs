//! What stays out of a container's reach, whatever uid it takes.

use serde_json::json;

use super::{AS_NOBODY, allowing, container};
use crate::support::{Builder, host};

#[test]
fn no_user_can_change_the_host_or_reach_init() {
    // `/mnt` stands for the host's files. All else that these name is the session's own.
    let prelude = "mkdir -m 777 mnt; mount --bind mnt /mnt";
    let attempts = [
        "mount -o remount,bind,rw /mnt",
        "touch /mnt/new",
        "sh -c ': >>/proc/sys/kernel/hostname'",
        "mknod /tmp/null c 1 3",
        "hostname sandbox",
        "unshare -U true",
        "unshare -m true",
        "nsenter -t 1 -m true",
        "ls /proc/1/fd/0",
        "ls /proc/1/root/",
        "head -c 0 /proc/1/mem",
        "sh -c ': >>/proc/1/oom_score_adj'",
        "strace -p 1",
        "prlimit --pid 1 --core=0",
        "renice -n 1 -p 1",
        "/usr/bin/python3 -c 'from socket import *; socket(AF_INET, SOCK_RAW, IPPROTO_ICMP)'",
    ];
    let refusals = ["permission denied", "not permitted", "read-only", "write-protected", "must be "];
    for (unprivileged, ranges, users) in [
        (false, String::new(), &["", AS_NOBODY][..]),
        (true, Builder::subordinate_ids_prelude(), &["", AS_NOBODY]),
        (true, String::new(), &[""]),
    ] {
        let daemon = allowing().unprivileged(unprivileged).prelude(&format!("{prelude}\n{ranges}")).start();
        let session = container(&daemon, json!({}));
        for (user, attempt) in users.iter().flat_map(|user| attempts.map(|attempt| (user, attempt))) {
            let output = session.fails(&format!("{user} {attempt}")).to_lowercase();
            assert!(
                refusals.iter().any(|refusal| output.contains(refusal)),
                "`{attempt}` printed {output:?}"
            );
        }
        // Only a daemon that is root has sessions that own the kernel's files.
        let paths =
            if unprivileged { "/ /proc/sys /sys/kernel" } else { "/ /proc/sys /sys/kernel /proc/meminfo" };
        let flags = format!("for path in {paths}; do findmnt -nfd backward -o OPTIONS -T $path; done");
        assert_eq!(session.ok(&format!("{flags} | cut -d, -f1 | uniq")), "ro\n");
        session.run("for signal in KILL STOP TERM CHLD; do kill -$signal 1; done");
        assert!(session.fails("rm /dev/null").contains("busy"));
        assert_eq!(session.ok("cat /proc/keys /proc/timer_list 2>&-; ls -A /sys/firmware 2>&-; :"), "");
        let status =
            "awk '/^(CapInh|CapEff|CapBnd|NoNewPrivs|Seccomp):/ { print $2 }' /proc/self/status | xargs";
        assert_eq!(session.ok(status), "0000000000000000 00000000a00405fb 00000000a00405fb 0 2\n");
    }
}

#[test]
fn a_private_network_adds_raw_sockets_and_nothing_else() {
    let daemon = allowing().start();
    let session = container(&daemon, json!({ "share_net": false, "uid": 65534 }));
    let sets = "awk '/^Cap(Eff|Bnd):/ { print $2 }' /proc/self/status | xargs";
    assert_eq!(session.ok(sets), "0000000000000000 00000000a00425fb\n");
    let session = container(&daemon, json!({ "share_net": false }));
    assert_eq!(
        session.ok("ls -A /sys/kernel/debug /sys/kernel/tracing /sys/fs/bpf 2>&- | grep -c '^[^/]'; :"),
        "0\n"
    );
    assert!(session.fails("ip link set lo up").contains("not permitted"));
}

#[test]
fn the_calls_that_docker_denies_are_denied_and_so_are_the_operators() {
    use syscalls::Sysno;
    // These arguments are invalid, so an allowed call gives another errno.
    let denied = [Sysno::bpf, Sysno::keyctl, Sysno::io_uring_setup, Sysno::perf_event_open, Sysno::kcmp];
    let calls: Vec<_> =
        denied.into_iter().chain([Sysno::clone3, Sysno::ptrace]).map(|call| call.id()).collect();
    let code = format!(
        "python3 -c 'import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for call in {calls:?}:
    libc.syscall(call, -1, 0, 0, 0, -1, 0); print(errno.errorcode[ctypes.get_errno()], end=\" \")'"
    );
    for (builder, ptrace) in [(allowing(), "ESRCH"), (allowing().args(["--seccomp-deny", "ptrace"]), "EPERM")]
    {
        let daemon = builder.start();
        assert_eq!(
            container(&daemon, json!({})).ok(&code),
            format!("{}ENOSYS {ptrace} ", "EPERM ".repeat(5))
        );
    }
}

#[test]
fn no_user_can_call_the_daemon() {
    for builder in [allowing(), allowing().with_subordinate_ids()] {
        let daemon = builder.start();
        let session = container(&daemon, json!({}));
        let call = format!("curl -s -o /dev/null -w '%{{http_code}}' http://{}/command", daemon.address);
        for user in ["", AS_NOBODY] {
            assert_eq!(session.ok(&format!("{user} {call}")), "403");
        }
        assert_eq!(host(&daemon.path(""), &call), "200");
    }
}

#[test]
fn another_user_of_the_session_cannot_reach_its_shell() {
    let daemon = allowing().start();
    let session = container(&daemon, json!({}));
    for attempt in ["ls /run/execd/in", "touch /run/execd/out/x"] {
        assert!(session.fails(&format!("{AS_NOBODY} {attempt}")).contains("Permission denied"));
    }
}

#[test]
fn the_program_that_init_runs_cannot_be_changed_through_it() {
    for unprivileged in [false, true] {
        let daemon = allowing().args(["--pool-size", "0"]).unprivileged(unprivileged).start();
        let sessions = [container(&daemon, json!({})), daemon.session("").0];
        let inits = daemon.descendants_named("execd-init");
        assert!(inits.len() >= sessions.len());
        for init in inits {
            let program = format!("/proc/{init}/exe");
            // That of a start-up probe may just have ended.
            let output = host(&daemon.path(""), &format!("! chmod --reference={program} {program} 2>&1"));
            assert!(output.contains("Read-only") || output.contains("No such file"), "{output:?}");
        }
    }
}

#[test]
fn a_container_starts_after_an_upgrade_has_replaced_the_program() {
    let daemon = allowing().start();
    host(&daemon.path(""), "rm execd; echo other >execd");
    assert_eq!(container(&daemon, json!({})).ok("cat /proc/1/comm"), "execd-init\n");
}
