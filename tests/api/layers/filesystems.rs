//! Commit to workspaces on file servers, and across subvolumes and project directories.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Daemon, FILE_SERVER, Fault, assert_same, host};

#[test]
fn a_file_servers_own_attributes_stay_and_its_slow_clock_hides_no_conflict() {
    let daemon = Daemon::builder().prelude(FILE_SERVER).start();
    let server = daemon.path("server");
    host(&server, "mkdir gone; echo old | tee a gone/x >b");
    let session = daemon.session_on(&daemon.path("share"));
    let careful = || session.post("/commit", json!({ "strategy": "fail-on-conflict" }));
    session.ok("mkdir d; rm -r gone; echo new | tee a >d/x");
    session.commit();
    assert_eq!(host(&server, "ls -A; cat a d/x"), "a\nb\nd\nnew\nnew\n");
    session.ok("echo newer >c");
    careful().json(200);

    session.ok("echo ours >b");
    host(&server, "echo 300 >../lag; echo theirs >b");
    careful().assert_error(409, "LAYER_REFUSED", "behind the daemon's");
    assert_eq!(host(&server, "ls -A; cat b"), "a\nb\nc\nd\ntheirs\n");
    session.commit();
    assert_eq!(host(&server, "cat b"), "ours\n");
}

#[test]
fn without_btimes_a_directory_that_the_session_never_saw_keeps_its_files() {
    let daemon = Daemon::builder().prelude(FILE_SERVER).start();
    let server = daemon.path("server");
    // Before Linux 6.13, file times advance in ticks.
    host(&server, "mkdir seen; touch seen/old; sleep .02");
    let session = daemon.session_on(&daemon.path("share"));
    session.fails("test -e unseen");
    host(&server, "mkdir unseen; touch unseen/theirs; sleep .02");
    session.ok("rm -r seen; mkdir seen unseen; touch seen/ours unseen/ours");
    session.commit();
    assert_eq!(host(&server, "echo */*"), "seen/ours unseen/ours unseen/theirs\n");
}

const BTRFS: (&str, &str) = ("truncate -s 128M disk; mkfs.btrfs -q disk", "btrfs subvolume create");
const XFS: (&str, &str) = ("truncate -s 300M disk; mkfs.xfs -q disk", "new_project");

/// Mounts the disk at `volume`. There, `model` has plain directories where `w` has the other kind.
fn daemon_on((format, create): (&str, &str)) -> Daemon {
    let prelude = format!(
        r#"new_project() {{ mkdir $1; chattr +P -p $((++projects)) $1; }}
        fill() {{
            mkdir $1 $1/plain; for d in a a/inner plain/b c; do $2 $1/$d; done; mkdir $1/a/{{gone,moved}}
            for f in top a/f a/g a/gone/f a/moved/f a/inner/f plain/b/f c/f; do echo old >$1/$f; done
        }}
        test -e disk || {{ {format}; mkdir volume; }} >/dev/null
        mount -o loop disk volume
        test -e volume/w || {{ fill volume/w '{create}'; fill volume/model mkdir; }} >/dev/null"#
    );
    Daemon::builder().prelude(&prelude).env("EXECD_POOL_SIZE", "0").start()
}

const EDITS: &str = "rm -r a/g a/gone; mv a/moved plain; mkdir a/d; chmod 700 a/inner
    echo new | tee top a/f a/d/f a/inner/f plain/b/f >z; mv c/f a/h";

fn look(daemon: &Daemon, name: &str) -> String {
    let list = "find . -printf '%m %p\\n' | sort; grep -r . | sort";
    daemon.in_namespace(&format!("cd {}/{name}; {list}", daemon.path("volume").display()))
}

fn edit_model(daemon: &Daemon, code: &str) -> String {
    daemon.in_namespace(&format!("cd {}; {code}", daemon.path("volume/model").display()));
    look(daemon, "model")
}

#[test]
fn a_commit_reaches_into_subvolumes_and_project_directories() {
    for filesystem in [BTRFS, XFS] {
        let daemon = daemon_on(filesystem);
        let session = daemon.session_on(&daemon.path("volume/w"));
        for edits in [EDITS, "echo newer | tee top a/f a/inner/f >z; rm a/d/f"] {
            session.ok(edits);
            session.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
            assert_same(&look(&daemon, "w"), &edit_model(&daemon, edits), filesystem.1);
        }

        session.ok("rm -r plain/b");
        let report = session.commit();
        let left = if filesystem == BTRFS { "rm plain/b/f" } else { "rm -r plain/b" };
        assert_same(&look(&daemon, "w"), &edit_model(&daemon, left), filesystem.1);
        assert_eq!(report["dropped"].to_string().contains("left empty"), filesystem == BTRFS, "{report}");
    }
}

#[test]
fn a_commit_across_subvolumes_is_all_or_nothing() {
    let mut daemon = daemon_on(BTRFS);
    let created = daemon.session_on(&daemon.path("volume/w")).created;
    daemon.attach(created.clone()).ok(EDITS);
    let url = format!("{}/commit", daemon.attach(created.clone()).url);
    let old = look(&daemon, "w");
    // The seventh comes after the root's files and those of `a`.
    for nth in [1, 4, 7] {
        let injection = Fault::inject(&daemon, "renameat2", "error=EIO", nth);
        assert_eq!(daemon.try_post(&url, json!({})), Some(500));
        assert!(injection.end());
        assert_same(&look(&daemon, "w"), &old, &format!("after an error at rename {nth}"));
    }

    let injection = Fault::inject(&daemon, "renameat2", "signal=KILL", 7);
    assert_eq!(daemon.try_post(&url, json!({})), None);
    injection.end();
    daemon.signal(Signal::KILL);
    let daemon = daemon.builder.clone().start();
    assert_same(&look(&daemon, "w"), &old, "after a kill");
    daemon.attach(created).commit();
    assert_same(&look(&daemon, "w"), &edit_model(&daemon, EDITS), "in the end");
}
