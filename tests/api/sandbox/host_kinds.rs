//! The main job in the places where users run it. Each works, or capabilities says what is missing.

use serde_json::{Value, json};
use syscalls::Sysno;

use crate::support::{Daemon, host, refusing};

const DOCKERS_AND_SYS_ADMIN: &str = "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,\
    +net_bind_service,+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap,+sys_admin";

/// Makes `root` the root directory, with the test's own directory at its usual path.
const PIVOT: &str = "mkdir -p root/{proc,sys,dev,tmp} root{dir}; mount --bind {dir} root{dir}
    for d in proc sys dev; do mount --rbind /$d root/$d; done
    cd root; pivot_root . .; umount -l . || busybox umount -l .; cd {dir}";

fn capabilities(daemon: &Daemon) -> Value {
    daemon.get("/v1/isolated/capabilities").json(200)
}

fn on_its_host(daemon: &Daemon, code: &str) -> String {
    daemon.stream("/command", json!({ "command": code })).finish().stdout()
}

/// Edit, branch, look at the changes and commit them.
pub fn main_job(daemon: &Daemon, workspace: &str) {
    let fill =
        format!("mkdir -p {workspace}/d {workspace}/gone; cd {workspace}; echo old | tee a d/x >gone/x");
    on_its_host(daemon, &fill);
    let parent = daemon.create(json!({ "workspace": { "path": workspace } }));
    parent.ok("echo new >a; rm -r gone; mv d e; A=1");
    let checkpoint = parent.checkpoint();
    parent.ok("rm a");
    parent.roll_back(&checkpoint);
    let fork = parent.fork(json!({})).remove(0);
    assert_eq!(fork.ok("cat a e/x; echo $A"), "new\nold\n1\n");
    assert_eq!(fork.get(&format!("/files/download?path={workspace}/a")).text(), "new\n");
    assert!(fork.diff_names().contains(&".wh.gone".into()));
    fork.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
    assert_eq!(on_its_host(daemon, &format!("cd {workspace}; ls -A; cat a e/x")), "a\ne\nnew\nold\n");

    let in_memory = daemon.create(json!({ "workspace": { "path": workspace, "persist": false } }));
    in_memory.ok("rm a");
    assert_eq!(in_memory.fork(json!({}))[0].changes(), ["deleted a"]);
}

#[test]
fn a_container_with_its_root_on_an_overlay() {
    let prelude = format!(
        "mkdir -p image/work/{{d,gone}} memory root; mount -t tmpfs t memory; mkdir memory/{{upper,work}}
        touch image/work/d/x; cp -P /bin /lib* /sbin image; mkdir image/{{usr,etc}}
        mount -t overlay o -o lowerdir=image,upperdir=memory/upper,workdir=memory/work root
        for d in usr etc; do mount --bind -o ro /$d root/$d; done
        {PIVOT}
        for m in $(findmnt -nlo TARGET -R /sys); do mount -o remount,bind,ro $m; done
        set -- setpriv --bounding-set={DOCKERS_AND_SYS_ADMIN} \"$@\""
    );
    // This process has more capabilities than the daemon, which so cannot tell it from a session.
    let daemon = Daemon::builder().prelude(&prelude).env("EXECD_ACCESS_TOKEN", "sesame").start();
    assert_eq!(on_its_host(&daemon, "stat -fc %T /work"), "overlayfs\n");
    main_job(&daemon, "/work");
    let found = capabilities(&daemon);
    assert_eq!([&found["limits"]["memory_bytes"], &found["setpriv_net_available"]], [false, false]);
    assert!(found["message"].as_str().unwrap().contains("limits.memory_bytes is unavailable"), "{found}");
}

#[test]
fn an_unprivileged_user() {
    let daemon = Daemon::builder().unprivileged(true).start();
    main_job(&daemon, daemon.path("w").to_str().unwrap());
}

#[test]
fn a_root_with_neither_bash_nor_bubblewrap() {
    let prelude = format!(
        "mkdir root; mount -t tmpfs t root; mkdir root/bin
        cp --parents -t root $(ldd execd $(command -v busybox) | grep -o '[[:space:]]/[^ ]*' | sort -u)
        cp $(command -v busybox) root/bin; for tool in $(busybox --list); do ln -s busybox root/bin/$tool || true; done 2>/dev/null
        {}",
        PIVOT.replace("umount -l . ||", "hash -r;")
    );
    let daemon = Daemon::builder().prelude(&prelude).args(["--isolator", "auto"]).start();
    assert_eq!(capabilities(&daemon)["isolator"], "native");
    assert_eq!(on_its_host(&daemon, "command -v bash || echo none"), "none\n");
    main_job(&daemon, "/work");
}

#[test]
fn a_kernel_that_gives_an_old_version() {
    let daemon = Daemon::builder().prelude("set -- setarch --uname-2.6 \"$@\"").start();
    main_job(&daemon, daemon.path("w").to_str().unwrap());
}

/// A daemon to which this call looks missing.
fn without(call: Sysno) -> Daemon {
    const ENOSYS: u32 = 38;
    Daemon::builder().prelude(&refusing(call, None, ENOSYS)).start()
}

#[test]
fn a_host_that_hides_newer_system_calls() {
    let daemon = without(Sysno::clone3);
    main_job(&daemon, daemon.path("w").to_str().unwrap());

    let needed = [
        (Sysno::openat2, "openat2"),
        (Sysno::fsopen, "fsopen"),
        (Sysno::pidfd_open, "pidfd"),
        (Sysno::unshare, "namespace"),
    ];
    for (call, cause) in needed {
        let daemon = without(call);
        let found = capabilities(&daemon);
        assert!(found["available"] == false && found["message"].as_str().unwrap().contains(cause), "{found}");
        let workspace = daemon.workspace("echo text >a");
        daemon.try_create(json!({ "workspace": { "path": workspace } })).assert_error(
            503,
            "SERVICE_UNAVAILABLE",
            cause,
        );
        assert_eq!(on_its_host(&daemon, "echo works"), "works\n", "without {call}");
        let download = daemon.get(&format!("/files/download?path={}/a", workspace.display()));
        assert_eq!(download.text(), host(&workspace, "cat a"), "without {call}");
    }
}

#[test]
fn a_user_who_cannot_enter_the_system_daemons_directory() {
    let private_etc = "mkdir -p etc; mount -t tmpfs t etc; mkdir etc/{upper,work}
        mount -t overlay o -o lowerdir=/etc,upperdir=etc/upper,workdir=etc/work /etc; rm -rf /etc/execd";
    let user = |code: &str| Daemon::builder().unprivileged(true).prelude(&format!("{private_etc}; {code}"));
    let daemon = user("mkdir -m 700 /etc/execd").start();
    daemon.session("").0.ok("true");
    assert!(daemon.log().contains("a filter there does not apply"));

    // A filter that is named, or is known to exist, is never left out.
    for builder in [
        user("mkdir -m 700 /etc/execd").args(["--seccomp-profile", "/etc/execd/other.bpf"]),
        user("install -D -m 600 /dev/null /etc/execd/seccomp.bpf"),
    ] {
        let found = capabilities(&builder.start());
        assert!(found["available"] == false && found["message"].to_string().contains("denied"), "{found}");
    }
}
