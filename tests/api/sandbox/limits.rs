//! Resource limits, and paths that a session must not read.

use serde_json::{Value, json};
use syscalls::Sysno;

use crate::support::{Daemon, Session, eventually, host, refusing};

fn limited(daemon: &Daemon, limits: Value) -> Session<'_> {
    daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": limits }))
}

fn cgroups_of(daemon: &Daemon) -> String {
    host(
        &daemon.path(""),
        &format!("find /sys/fs/cgroup -name 'execd-session-{}-*' 2>/dev/null || true", daemon.pid()),
    )
}

/// With no pool, so that a daemon whose sessions are deleted leaves no cgroup.
fn unpooled() -> crate::support::Builder {
    Daemon::builder().args(["--pool-size", "0"])
}

#[test]
fn a_memory_hog_is_killed_and_its_session_and_neighbour_go_on() {
    let daemon = unpooled().start();
    let (hog, neighbour) = (limited(&daemon, json!({ "memory_bytes": 64 << 20 })), daemon.session("").0);
    let allocate = |megabytes| format!("python3 -c 'b\"x\" * ({megabytes} << 20)'");
    hog.ok(&allocate(16));
    let run = hog.run(&allocate(200));
    assert_eq!((run.exit_code(), &run.last()["reason"]), (137, &json!("memory")));
    assert_eq!(hog.run("false").last().get("reason"), None);
    assert!(hog.fails("head -c 200M /dev/zero >/tmp/big").contains("No space left"));
    neighbour.ok(&allocate(200));

    let state = hog.get("").json(200);
    assert_eq!(state["limits"]["memory_bytes"], 64 << 20);
    assert!((32 << 20..=64 << 20).contains(&state["usage"]["memory_bytes"].as_u64().unwrap()), "{state}");
    assert!(!cgroups_of(&daemon).is_empty());
    hog.delete("").json(200);
    eventually("the cgroups are gone", || cgroups_of(&daemon).is_empty());
}

#[test]
fn a_fork_loop_stops_at_its_limit() {
    let daemon = unpooled().args(["--session-pids", "20"]).start();
    let (forker, neighbour) = (daemon.session("").0, limited(&daemon, json!({ "pids": 0 })));
    let fork = "python3 -c 'import os, time
for count in range(50):
    try: os.fork() or (time.sleep(300), os._exit(0))
    except BlockingIOError: break
print(count)'";
    assert_eq!(forker.ok(fork), "18\n");
    assert_eq!(forker.get("").json(200)["usage"]["pids"], 19);
    assert_eq!(neighbour.ok(fork), "49\n");
    forker.delete("").json(200);
}

#[test]
fn a_busy_loop_is_throttled() {
    let daemon = unpooled().start();
    let session = limited(&daemon, json!({ "cpus": 0.1 }));
    session.start(json!({ "code": "while :; do :; done", "timeout_seconds": 1 })).finish();
    let counters = format!(
        "cd {}; cat cpu.stat",
        cgroups_of(&daemon)
            .lines()
            .find(|path| {
                let stat = std::fs::read_to_string(std::path::Path::new(path).join("cpu.stat"));
                stat.is_ok_and(|stat| stat.contains("nr_throttled"))
            })
            .unwrap()
    );
    assert!(!host(&daemon.path(""), &counters).contains("nr_throttled 0"));
    let state = session.get("").json(200);
    assert!(
        state["limits"]["cpus"] == 0.1 && state["usage"]["cpu_microseconds"].as_u64().unwrap() > 0,
        "{state}"
    );
    session.delete("").json(200);
}

#[test]
fn a_cpu_limit_may_exceed_the_daemons_own() {
    // Only v1 objects, so elsewhere the daemon stays where it is.
    let prelude = "if tree=$(findmnt -rnt cgroup -O cpu -o TARGET); then
        group=$tree$(sed -nE 's/^[0-9]+:(.*,)?cpu(,.*)?://p' /proc/self/cgroup)/execd-test-$$
        mkdir $group; echo $group >group; echo 200000 >$group/cpu.cfs_quota_us; echo $$ >$group/cgroup.procs
    fi";
    let mut daemon = unpooled().prelude(prelude).start();
    let session = limited(&daemon, json!({ "cpus": 4 }));
    session.ok("true");
    assert_eq!(session.get("").json(200)["limits"]["cpus"], 4.0);
    session.delete("").json(200);
    daemon.signal(rustix::process::Signal::TERM);
    let remove = "test ! -e group || find $(cat group) -type d -delete 2>&1 || true";
    eventually("the daemon's group is removed", || host(&daemon.path(""), remove).is_empty());
}

#[test]
fn the_next_daemon_removes_a_crashed_ones_cgroups() {
    let mut daemon = unpooled().start();
    limited(&daemon, json!({ "pids": 10 }));
    // A daemon of another test may remove them as soon as this one is dead.
    assert!(!cgroups_of(&daemon).is_empty());
    daemon.signal(rustix::process::Signal::KILL);
    eventually("they are gone", || {
        daemon.builder.clone().start();
        cgroups_of(&daemon).is_empty()
    });
}

#[test]
fn limits_that_cannot_be_enforced_are_refused() {
    const CLONE_NEWCGROUP: u32 = 0x0200_0000;
    let hosts = [
        (Daemon::builder().unprivileged(true), "cgroup"),
        (Daemon::builder().prelude("for tree in $(findmnt -rnt cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro $tree; done"), "Read-only"),
        (Daemon::builder().args(["--cgroup-root", "{dir}/home"]), "cannot read the cgroup"),
        // The groups can be made, and only a session shows that its shell cannot start in them.
        (Daemon::builder().prelude(&refusing(Sysno::unshare, Some(CLONE_NEWCGROUP), 1)), "not permitted"),
    ];
    for (builder, cause) in hosts {
        let daemon = builder.start();
        assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["limits"]["pids"], false);
        let body = json!({ "workspace": { "path": daemon.workspace("") }, "limits": { "pids": 10 } });
        daemon.try_create(body).assert_error(503, "NOT_SUPPORTED", cause);
        daemon.session("").0.ok("true");
    }
    let daemon = Daemon::start();
    for (limits, cause) in [
        (json!({ "memory": 1 }), "unknown field"),
        (json!({ "memory_bytes": 64 }), "at least"),
        (json!({ "cpus": -1 }), "cpus"),
        (json!({ "pids": 1 }), "pids"),
    ] {
        daemon.try_create(json!({ "workspace": { "path": "/tmp" }, "limits": limits })).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            cause,
        );
    }
}

#[test]
fn a_v2_group_without_the_controller_is_refused_by_name() {
    let find = "echo $(findmnt -rnt cgroup2 -o TARGET | head -1)$(sed -n 's/^0:://p' /proc/self/cgroup)";
    let own = host("/".as_ref(), find);
    let parent = std::path::Path::new(own.trim()).join(format!("execd-test-{}", std::process::id()));
    // A new group passes no controller on to its children.
    let root = parent.join("root");
    std::fs::create_dir_all(&root).expect("THIS TEST NEEDS cgroup2");
    let daemon = Daemon::builder().args(["--cgroup-root", root.to_str().unwrap()]).start();
    let reply =
        daemon.try_create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": { "pids": 10 } }));
    std::fs::remove_dir(root).and_then(|()| std::fs::remove_dir(parent)).unwrap();
    reply.assert_error(503, "NOT_SUPPORTED", "has no pids controller");
}

#[test]
fn hidden_paths_are_empty_and_safe_from_commit() {
    let daemon = Daemon::start();
    let (path, other) = (
        daemon.workspace("mkdir -p d/keys; echo secret | tee d/keys/k .env"),
        daemon.workspace("echo secret >f"),
    );
    let hide = json!([path.join("d/keys"), path.join(".env"), other, path.join("missing")]);
    let session =
        daemon.create(json!({ "workspace": { "path": path }, "profile": "balanced", "hide": hide }));
    assert_eq!(session.ok(&format!("cat .env; find d/keys {} -type f; touch new", other.display())), "");
    session.fails("rm -rf .env d");
    session.commit();
    session.ok("mv d e");
    session.get("/diff").assert_error(409, "LAYER_REFUSED", "d/keys");
    assert_eq!(host(&path, "cat .env d/keys/k new"), "secret\nsecret\n");
    for hidden in [&path, std::path::Path::new("/"), "/proc".as_ref(), "relative".as_ref()] {
        daemon.try_create(json!({ "workspace": { "path": path }, "hide": [hidden] })).assert_error(
            400,
            "RUNTIME_ERROR",
            "hidden path",
        );
    }
}

#[test]
fn tenants_see_only_their_own_workspace() {
    for unprivileged in [false, true] {
        let daemon =
            Daemon::builder().args(["--tenant-roots", "{dir}/tenants"]).unprivileged(unprivileged).start();
        let create = |name: &str, mode| {
            daemon.create(json!({ "workspace": { "path": daemon.path("tenants").join(name), "mode": mode }, "profile": "balanced" }))
        };
        let first = create("a/work", "rw");
        first.ok("touch mine");
        for mode in ["overlay", "rw", "ro"] {
            assert_eq!(create("b", mode).ok("ls -R .. | xargs; ! touch ../x 2>/dev/null"), "..: b ../b:\n");
        }
        assert_eq!(first.ok("ls ../.. .| xargs"), ".: mine ../..: a\n");
    }
}

#[test]
fn a_private_network_is_pinned_for_the_sessions_life() {
    let daemon = unpooled().start();
    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "share_net": false }));
    let namespace = session.ok("readlink /proc/self/ns/net");
    let is_pinned = || {
        host(&daemon.path(""), &format!("readlink /proc/{}/fd/* || true", daemon.pid())).contains(&namespace)
    };
    assert!(is_pinned());
    session.delete("").json(200);
    eventually("the pin is released", || !is_pinned());
}
