//! `doctor` gives each cause its own remedy.

use serde_json::Value;
use syscalls::Sysno;

use super::User;
use crate::support::{Builder, Daemon, refusing};

const EPERM: u32 = 1;
const ENOSYS: u32 = 38;

/// The remedy for the check with this name.
fn remedy(builder: Builder, name: &str) -> String {
    let daemon = builder.env("EXECD_ACCESS_TOKEN", "sesame").env("EXECD_POOL_SIZE", "0").start();
    let report = User::of(&daemon, "").run("execctl doctor --json").stdout;
    assert!(!report.contains("sysctl"), "{report}");
    let report: Value = serde_json::from_str(&report).unwrap();
    let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    check.and_then(|check| check["fix"].as_str()).unwrap_or_else(|| panic!("{report}")).into()
}

#[test]
fn each_obstacle_to_isolation_has_its_remedy() {
    let root = |prelude: &str| Daemon::builder().prelude(prelude);
    let user = |prelude: &str| root(prelude).unprivileged(true);
    let no_namespaces = refusing(Sysno::unshare, None, EPERM);
    let no_openat2 = refusing(Sysno::openat2, None, ENOSYS);
    // The limit is that of a new user namespace.
    let forbidden = r#"set -- unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces
        exec setpriv --bounding-set=-all "$@"' sh "$@""#;
    let as_on_ubuntu = "mount -t tmpfs t /proc/sys/kernel
        echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
    let hosts = [
        (root(forbidden), "needs no user namespace"),
        (user(&format!("{as_on_ubuntu}\n{no_namespaces}")), "deploy/apparmor/execd"),
        (user(&no_namespaces).env("KUBERNETES_SERVICE_HOST", "127.0.0.1"), "--cap-add SYS_ADMIN"),
        (user("mount -t tmpfs t /proc/bus"), "systempaths=unconfined"),
        (root(&no_namespaces), "mount and create namespaces"),
        (root(&no_openat2), "allow that call"),
        (root(&format!("{no_openat2}\nset -- setarch --uname-2.6 \"$@\"")), "Upgrade the kernel"),
        (root("echo >filter").args(["--seccomp-profile", "{dir}/filter"]), "EXECD_SECCOMP_PROFILE"),
        (Daemon::builder().args(["--shell", "/bin/false"]), "EXECD_SHELL"),
    ];
    for (builder, expected) in hosts {
        let remedy = remedy(builder, "Isolation");
        assert!(remedy.contains(expected), "{remedy:?} lacks {expected:?}");
    }
}

#[test]
fn each_missing_feature_has_the_remedy_for_its_cause() {
    let read_only =
        "for tree in $(findmnt -rnt cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro $tree; done";
    let closed = || Daemon::builder().unprivileged(true).args(["--upper-root", "/etc/execd-test-state"]);
    for (builder, name, expected) in [
        (Daemon::builder().prelude(read_only), "Memory limits", "tree is read-only"),
        (Daemon::builder().args(["--cgroup-root", "{dir}/home"]), "CPU limits", "Set cgroup_root"),
        (closed(), "Stored changes", "Give upper_root to"),
        (closed(), "Commit", "Give upper_root to"),
    ] {
        let remedy = remedy(builder, name);
        assert!(remedy.contains(expected), "{remedy:?} lacks {expected:?}");
    }
}

#[test]
fn a_host_without_pidfds_can_still_be_examined() {
    let user = User::new(false, "");
    let filter = refusing(Sysno::pidfd_open, None, ENOSYS);
    let outcome = user.run(&format!("set -- execctl doctor --local; {filter}; \"$@\""));
    assert!(outcome.code == 1 && outcome.stdout.contains("allow that call"), "{outcome:?}");
    assert!(user.is_tidy());
}
