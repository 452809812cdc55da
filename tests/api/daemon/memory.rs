//! A daemon in a container that has a memory limit and read-only cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::{Builder, Daemon, eventually, host};

const LIMIT: u64 = 512 << 20;

/// A new cgroup with `LIMIT`. Declare it before its daemon, which must end first.
struct Container(PathBuf);

impl Container {
    fn new() -> Self {
        let name = format!("execd-test-{}-{}", std::process::id(), fastrand::u64(..));
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (group, limits) = match membership.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, own)) => (
                format!("/sys/fs/cgroup/memory{own}/{name}"),
                format!("echo {LIMIT} >memory.limit_in_bytes; echo 0 >memory.swappiness"),
            ),
            None => (
                format!("/sys/fs/cgroup/{name}"),
                format!("echo {LIMIT} >memory.max; echo 0 >memory.swap.max"),
            ),
        };
        fs::create_dir(&group).unwrap();
        let container = Self(group.into());
        host(&container.0, &limits);
        container
    }

    fn builder(&self, prelude: &str) -> Builder {
        Daemon::builder().args(["--pool-size=0"]).prelude(&format!(
            "echo $$ >{}/cgroup.procs; {prelude}
            for tree in $(findmnt -rnt cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro $tree; done",
            self.0.display()
        ))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let remove =
            format!("find {} -depth -type d -exec rmdir {{}} + 2>/dev/null || true", self.0.display());
        eventually("the cgroup is gone", || host(Path::new("/"), &remove).is_empty() && !self.0.exists());
    }
}

fn allocate(megabytes: u32) -> String {
    format!("python3 -c 'b\"x\" * ({megabytes} << 20)'")
}

#[test]
fn workloads_are_killed_before_the_daemon() {
    let code = "cat /proc/$$/oom_score_adj";
    for builder in [Daemon::builder(), Daemon::builder().unprivileged(true)] {
        let daemon = builder.start();
        let own = fs::read_to_string(format!("/proc/{}/oom_score_adj", daemon.pid())).unwrap();
        let raised = format!("{}\n", (own.trim().parse::<i32>().unwrap() + 500).min(1000));
        assert_eq!(daemon.session("").0.ok(code), raised);
        assert_eq!(daemon.stream("/command", json!({ "command": code })).finish().stdout(), raised);
        assert_eq!(fs::read_to_string(format!("/proc/{}/oom_score_adj", daemon.pid())).unwrap(), own);
    }
    // There the daemon writes it, a moment after the start.
    let daemon = Daemon::builder().unprivileged(true).args(["--init"]).start();
    let wait = "until test $(cat /proc/$$/oom_score_adj) -ge 500; do sleep .01; done; echo raised";
    assert_eq!(daemon.stream("/command", json!({ "command": wait })).finish().stdout(), "raised\n");
}

#[test]
fn without_cgroups_the_start_warns_and_a_hog_dies_alone() {
    let container = Container::new();
    let daemon = container.builder("").start();
    assert!(daemon.log().contains("sessions have no cgroups"));
    let (hog, neighbour) = (daemon.session("").0, daemon.session("").0);
    assert_eq!(hog.run(&allocate(1024)).exit_code(), 137);
    assert_eq!(neighbour.ok("echo alive"), "alive\n");
}

#[test]
fn a_claimed_cgroup_gives_each_session_its_limit() {
    let container = Container::new();
    let start =
        |prelude: &str| container.builder(prelude).args(["--claim-cgroup", "--session-memory=64MiB"]).start();
    assert!(start("").log().contains("sessions have no cgroups"), "it has claimed the host's whole tree");
    // As a container engine does, this shows only the container's own group.
    let daemon = start(&format!("mount --bind {0:?} $(findmnt -no TARGET -T {0:?})", container.0));
    assert!(!daemon.log().contains("sessions have no cgroups"));
    let session = daemon.session("").0;
    assert_eq!(session.run(&allocate(128)).last()["reason"], "memory");
    assert_eq!(session.ok("findmnt -rnt cgroup,cgroup2 -o VFS-OPTIONS | cut -d, -f1 | sort -u"), "ro\n");
    session.delete("").json(200);
    let groups = format!("find /sys/fs/cgroup -name 'execd-session-{}-*' 2>/dev/null || true", daemon.pid());
    eventually("its cgroups are gone", || host(Path::new("/"), &groups).is_empty());
}

#[test]
fn layers_on_a_tmpfs_meet_their_quota_before_the_memory_limit() {
    let container = Container::new();
    let builder = container.builder("mkdir -p state; mount -t tmpfs state state");
    let cap = |daemon: &Daemon| {
        daemon.get("/v1/isolated/capabilities").json(200)["persist"]["max_size_bytes_limit"].clone()
    };
    assert_eq!(cap(&builder.clone().args(["--upper-max-bytes=1GiB"]).start()), 1 << 30);

    let daemon = builder.start();
    assert!(daemon.log().contains("upper_root is a tmpfs"));
    assert_eq!(cap(&daemon), LIMIT / 4);
    let session = daemon.session("").0;
    session.run("head -c 160M /dev/zero >big");
    eventually("the quota ends it", || session.get("").json(200)["status"] == "dead");
}
