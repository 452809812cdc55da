//! A warm sandbox cannot be told from a cold one.

use std::path::Path;

use crate::support::{Daemon, Session, eventually, host};

/// Returns once the pool holds a finished sandbox for `workspace`, with that sandbox's id.
fn warm_up(daemon: &Daemon, workspace: &Path) -> String {
    for _ in 0..2 {
        daemon.session_on(workspace).delete("").json(200);
    }
    let is_mounted = |pid: &i32| {
        let read = |name| std::fs::read_link(format!("/proc/{pid}/{name}")).unwrap_or_default();
        read("exe").ends_with("bash") && read("cwd") == workspace
    };
    let spares = || {
        std::fs::read_dir(daemon.path("state/sessions"))
            .unwrap()
            .flatten()
            .map(|entry| entry.file_name())
            .collect::<Vec<_>>()
    };
    eventually("a sandbox waits in the workspace", || {
        daemon.descendants().iter().any(is_mounted) && spares().len() == 1
    });
    spares()[0].to_str().unwrap().into()
}

/// What a session looks like from inside. This deletes it.
fn portrait(session: Session) -> String {
    let look = "echo $$ $PWD $SHLVL ${OLDPWD-none} $-; env | sort; umask; id; ls -ldn . *; cat a; cut -d' ' -f5,6 /proc/self/mountinfo";
    let seen = session.ok(look);
    session.delete("").json(200);
    seen
}

#[test]
fn cold_bare_and_finished_sandboxes_look_alike() {
    let cold = Daemon::builder().args(["--pool-size", "0", "--upper-root", "{dir}/cold"]).start();
    let warm = cold.builder.clone().args(["--pool-size", "1", "--upper-root", "{dir}/state"]).start();
    let workspace = cold.workspace("echo old >a");
    eventually("a bare sandbox waits", || warm.descendants_named("bash").len() == 1);
    assert_eq!(portrait(warm.session_on(&workspace)), portrait(cold.session_on(&workspace)));

    // An edit in place leaves the finished sandbox usable.
    eventually("a finished sandbox is claimed", || {
        let spare = warm_up(&warm, &workspace);
        std::fs::write(workspace.join("a"), &spare).unwrap();
        let session = warm.session_on(&workspace);
        let was_claimed = session.created["session_id"] == spare;
        assert_eq!(portrait(session), portrait(cold.session_on(&workspace)));
        was_claimed
    });
}

#[test]
fn a_workspace_may_change_in_any_way_after_warming() {
    let changes = [
        ("echo new >b; mv b a", "new 755"),
        ("chmod 750 .", "old 750"),
        ("mv $PWD $PWD.old; mkdir $PWD; echo new >$PWD/a", "new 755"),
        ("mount -t tmpfs -o mode=711 t $PWD; echo new >$PWD/a", "new 711"),
        ("echo new >$PWD.file; mount --bind $PWD.file a", "new 755"),
    ];
    for (change, expected) in changes {
        let daemon = Daemon::builder().prelude("").start();
        let workspace = daemon.workspace("echo old >a; chmod 755 .");
        warm_up(&daemon, &workspace);
        daemon.in_namespace(&format!("cd {}; {change}", workspace.display()));
        assert_eq!(
            daemon.session_on(&workspace).ok("echo $(cat a; stat -c %a .)").trim(),
            expected,
            "{change}"
        );
    }
}

#[test]
fn a_burst_larger_than_the_pool_all_succeeds() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("");
    std::thread::scope(|scope| {
        for number in 0..16 {
            let (daemon, workspace) = (&daemon, &workspace);
            scope.spawn(move || {
                assert_eq!(
                    daemon.session_on(workspace).ok(&format!("touch {number}; ls")),
                    format!("{number}\n")
                )
            });
        }
    });
}

#[test]
fn the_pool_grows_with_demand_and_shrinks_when_idle() {
    let daemon = Daemon::start();
    let waiting = || daemon.descendants_named("execd-init").len();
    eventually("a bare sandbox waits", || waiting() == 1);
    let (parent, _) = daemon.session("");
    parent.fork(serde_json::json!({ "count": 8 })).iter().for_each(|fork| drop(fork.delete("").json(200)));
    parent.delete("").json(200);
    eventually("the pool has grown", || waiting() == 4);
    eventually("the pool has shrunk", || waiting() == 1);
}

#[test]
fn a_warm_sandbox_knows_the_git_index_of_its_own_create() {
    let daemon = Daemon::builder().args(["--pool-size", "1"]).start();
    let workspace = daemon.workspace(
        "git init -qb main; git config user.name t; git config user.email t@example.com
        mkdir src; echo 1 >src/c; git add .; git commit -qm 1
        git checkout -qb other; echo 2 >src/c; git commit -qam 2; git checkout -q main",
    );
    warm_up(&daemon, &workspace);
    host(&workspace, "git checkout -q other");
    let session = daemon.session_on(&workspace);
    session.ok("git checkout -q main");
    host(&workspace, "touch -d @1 src/c; git status");
    session.commit();
    assert_eq!(host(&workspace, "git status --short --branch"), "## main\n");
}

#[test]
fn a_container_engines_mounts_are_not_shown_and_leave_the_pool_alone() {
    const CONTAINER: &str = "/var/lib/docker/container";
    let mount = |name| {
        format!(
            "mkdir {CONTAINER}{name}; mount -t tmpfs shm {CONTAINER}{name}; mkdir {CONTAINER}{name}/d; touch {CONTAINER}{name}/d/f"
        )
    };
    let prelude = format!(
        "mount -t tmpfs lib /var/lib; mkdir -p /var/lib/docker/keys /var/lib/other; {}
        touch /var/lib/docker/keys/covered; mount -t tmpfs cover /var/lib/docker/keys",
        mount("1")
    );
    // Whatever empties the pool also replaces the fork server, which is easier to see with no pool.
    let daemon =
        Daemon::builder().prelude(&prelude).args(["--pool-size=0"]).env("TOKIO_WORKER_THREADS", "2").start();
    let workspace = daemon.workspace("");
    daemon.session_on(&workspace).delete("").json(200);
    let server = daemon.descendants_named("execd-forks");
    daemon.in_namespace(&format!("{}; mount -t tmpfs t /var/lib/other; umount /var/lib/other", mount("2")));
    assert_eq!(daemon.session_on(&workspace).ok("find /var/lib -type f"), "");
    assert_eq!(daemon.descendants_named("execd-forks"), server);

    for (path, files) in [("2", "./d/f\n"), ("2/d", "./f\n")] {
        assert_eq!(daemon.session_on(Path::new(&format!("{CONTAINER}{path}"))).ok("find -type f"), files);
    }
    daemon.in_namespace("mount -t tmpfs t /var/lib/other; touch /var/lib/other/g");
    assert_eq!(daemon.session_on(&workspace).ok("ls /var/lib/other"), "g\n");
}

#[test]
fn a_bind_that_is_made_again_from_a_new_directory_is_seen() {
    let bind = |text| {
        format!(
            "mkdir /var/lib/source; echo {text} >/var/lib/source/f; mount --bind /var/lib/source /var/lib/shown"
        )
    };
    let daemon = Daemon::builder()
        .prelude(&format!("mount -t tmpfs lib /var/lib; mkdir /var/lib/shown; {}", bind("old")))
        .start();
    assert_eq!(daemon.session("").0.ok("cat /var/lib/shown/f"), "old\n");
    daemon.in_namespace(&format!("umount /var/lib/shown; rm -r /var/lib/source; {}", bind("new")));
    assert_eq!(daemon.session("").0.ok("cat /var/lib/shown/f"), "new\n");
}

#[test]
fn on_many_cores_the_pool_fills_and_refills() {
    let daemon = Daemon::builder().args(["--pool-size=6"]).env("TOKIO_WORKER_THREADS", "16").start();
    let waiting = || daemon.descendants_named("execd-init").len();
    eventually("the pool is full", || daemon.descendants_named("bash").len() == 6 && waiting() == 6);
    daemon.session("").0.delete("").json(200);
    eventually("the pool is full again", || daemon.descendants_named("bash").len() == 6 && waiting() == 6);
}
