//! What `/proc`, `/sys` and the scheduler tell a session about itself.

use serde_json::json;

use super::{STRANGER, session_with};
use crate::support::{Daemon, Session, each_identity, eventually, host};

const NAME_A_THREAD: &str = r#"/usr/bin/python3 -c 'import ctypes, threading
done = threading.Event(); thread = threading.Thread(target=done.wait); thread.start()
print(ctypes.CDLL(None).pthread_setname_np(ctypes.c_ulong(thread.ident), b"worker"))
print(open(f"/proc/self/task/{thread.native_id}/comm").read(), end=""); done.set()'"#;

/// The entries of `/proc` that are on a writable mount and either a directory or the caller's own.
/// It asks the kernel, and changes nothing.
const UNPROTECTED: &str = r#"/usr/bin/python3 -c 'import os
for name in os.listdir("/proc"):
    path = "/proc/" + name
    if not os.path.islink(path) and (name == "1" or not name.isdigit()):
        is_open = os.path.isdir(path) or os.stat(path).st_uid == os.getuid() or os.access(path, os.W_OK)
        if is_open and not os.statvfs(path).f_flag & os.ST_RDONLY: print(name)'"#;

#[test]
fn a_process_can_write_to_its_own_files_in_proc_and_to_no_others() {
    let check = |session: Session| {
        assert_eq!(session.ok(NAME_A_THREAD), "0\nworker\n");
        assert_eq!(session.ok(UNPROTECTED), "");
        session.ok("echo 900 >/proc/self/oom_score_adj; flock /run/lock/x true");
    };
    each_identity(|daemon, uid_mode| {
        check(session_with(daemon, json!({ "uid_mode": uid_mode })));
        if daemon.is_root() {
            check(session_with(daemon, json!({ "uid_mode": uid_mode, "uid": STRANGER })));
        }
    });
}

#[test]
fn sys_lists_a_private_networks_own_interfaces() {
    each_identity(|daemon, uid_mode| {
        let session = session_with(daemon, json!({ "uid_mode": uid_mode, "share_net": false }));
        // Some drivers put an interface into every new namespace.
        let listed = session.ok("tail -n +3 /proc/net/dev | cut -d: -f1 | xargs -n1 | sort | xargs");
        assert_eq!(session.ok("ls -d /sys/class/net/*/ | cut -d/ -f5 | sort | xargs"), listed);
        assert_eq!(session.ok("findmnt -no OPTIONS -d backward -f /sys | cut -d, -f1"), "ro\n");
    });
}

#[test]
fn sys_shows_a_session_its_own_limits() {
    let daemon =
        Daemon::builder().args(["--pool-size", "0"]).env("EXECD_ALLOW_CONTAINER_PROFILE", "true").start();
    for (profile, share_net) in [("strict", true), ("strict", false), ("container", false)] {
        let limits = json!({ "memory_bytes": 256 << 20, "pids": 77 });
        let session =
            session_with(&daemon, json!({ "profile": profile, "share_net": share_net, "limits": limits }));
        let read = "cd /sys/fs/cgroup; cat memory.max pids.max 2>/dev/null || cat memory/memory.limit_in_bytes pids/pids.max";
        assert_eq!(session.ok(read), format!("{}\n77\n", 256 << 20));
        session.fails("test -w pids.max || test -w pids/pids.max");
        assert_eq!(session.ok("grep -E '^0:|:memory:' /proc/self/cgroup | cut -d: -f3 | sort -u"), "/\n");
        session.delete("").json(200);
    }
    // A daemon that is killed leaves its cgroups behind.
    let find = format!("find /sys/fs/cgroup -name 'execd-session-{}-*' 2>/dev/null || true", daemon.pid());
    eventually("the cgroups are gone", || host(&daemon.path(""), &find).is_empty());
}

fn processors(session: &Session) -> String {
    session.ok("awk '/^Cpus_allowed_list/ { print $2 }' /proc/$$/status")
}

#[test]
fn a_cpu_limit_sets_the_count_of_processors_and_busy_sessions_get_different_ones() {
    let own = rustix::thread::sched_getaffinity(None).unwrap();
    let two: Vec<_> = (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| own.is_set(*cpu)).take(2).collect();
    assert_eq!(two.len(), 2, "THIS TEST NEEDS TWO PROCESSORS");
    let prelude = format!("set -- taskset -c {},{} \"$@\"", two[0], two[1]);
    let daemon = Daemon::builder().args(["--pool-size", "0"]).prelude(&prelude).start();
    let limited = |cpus: f64| session_with(&daemon, json!({ "limits": { "cpus": cpus } }));

    let wide = limited(1.5);
    assert_eq!([wide.ok("nproc"), daemon.session("").0.ok("nproc")], ["2\n"; 2]);
    let sessions = [limited(0.2), limited(0.2), limited(0.2)];
    assert_eq!(sessions[0].ok("nproc"), "1\n");
    // Of three, two share a processor.
    let masks = sessions.each_ref().map(processors);
    let pairs = [(0, 1), (0, 2), (1, 2)];
    let (a, b) = pairs.into_iter().find(|(a, b)| masks[*a] == masks[*b]).unwrap();
    for index in [a, b] {
        // Several, since a throttled process does not count as one that wants to run.
        sessions[index].ok("for _ in 1 2 3; do while :; do :; done >/dev/null 2>&1 & done");
    }
    eventually("they have been moved apart", || processors(&sessions[a]) != processors(&sessions[b]));

    for session in sessions.iter().chain([&wide]) {
        session.delete("").json(200);
    }
    let find = format!("find /sys/fs/cgroup -name 'execd-session-{}-*' 2>/dev/null || true", daemon.pid());
    eventually("the cgroups are gone", || host(&daemon.path(""), &find).is_empty());
}
