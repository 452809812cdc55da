//! A rollback whose upper layer was made ahead of time cannot be told from any other.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::json;

use super::checkpoints::lower_layers;
use crate::support::{Daemon, Session, each_identity, eventually, host, tree};

/// A layer in `frozen` that has been mounted, and that no session has recorded as its own.
fn next_upper(daemon: &Daemon) -> Option<PathBuf> {
    let mut layers = daemon.path("state/frozen").read_dir().unwrap().flatten().map(|layer| layer.path());
    layers.find(|layer| {
        layer.join("upper").exists()
            && layer.join("work/work").exists()
            && !layer.join("origin.json").exists()
    })
}

/// Returns the next upper layer, open.
fn roll_back_and_wait(daemon: &Daemon, session: &Session, checkpoint: &str) -> File {
    session.roll_back(checkpoint);
    session.ok("true");
    let mut next = None;
    eventually("the next upper layer is mounted", || {
        next = next_upper(daemon).and_then(|path| File::open(path).ok());
        next.is_some()
    });
    next.unwrap()
}

#[test]
fn it_shows_the_workspace_as_it_is_at_the_rollback() {
    let changes = [
        ("echo new >d/b; mv d/b d/a", "new 755", true),
        ("echo new >d/a", "new 755", true),
        ("chmod 750 .", "old 750", false),
    ];
    for (change, expected, is_used) in changes {
        let daemon = Daemon::start();
        let (session, workspace) = daemon.session("mkdir d; echo old >d/a; chmod 755 .");
        let start = session.checkpoint();
        let next = roll_back_and_wait(&daemon, &session, &start);
        session.ok("cat d/a; echo own >d/a; touch c");
        host(&workspace, change);
        session.roll_back(&start);
        assert_eq!(session.ok("echo $(cat d/a; stat -c %a .)").trim(), expected, "{change}");
        assert_eq!(session.changes(), [""; 0], "{change}");
        let place = std::fs::read_link(format!("/proc/self/fd/{}", next.as_raw_fd())).unwrap();
        assert_eq!(place.starts_with(daemon.path("state/sessions")), is_used, "{change}");
    }
}

#[test]
fn what_is_written_to_it_is_committed_and_survives_a_crash() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("echo 0 >a");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok("echo 1 >a; touch b");
        let first = session.checkpoint();
        roll_back_and_wait(daemon, &session, &first);
        session.ok("touch lost");
        roll_back_and_wait(daemon, &session, &first);
        session.ok("rm b; touch c");
        assert_eq!(session.changes(), ["modified a", "added c"]);
        session.commit();
        assert_eq!((tree(&workspace), host(&workspace, "cat a")), ("a c\n".into(), "1\n".into()));
        session.delete("").json(200);
        eventually("every layer is freed", || lower_layers(daemon) == 0);
    });

    let mut daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.ok("touch a");
    let first = session.checkpoint();
    roll_back_and_wait(&daemon, &session, &first);
    roll_back_and_wait(&daemon, &session, &first);
    session.ok("touch b");
    let created = session.created;
    daemon.signal(Signal::KILL);
    let daemon = daemon.builder.clone().start();
    assert_eq!(daemon.attach(created).diff_names(), ["a", "b"]);
    eventually("only the checkpoint's layer is left", || lower_layers(&daemon) == 1);
}

#[test]
fn it_serves_only_its_own_checkpoint_and_sandbox() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let [first, second] = ["a", "b"].map(|name| {
        session.ok(&format!("touch {name}"));
        session.checkpoint()
    });
    roll_back_and_wait(&daemon, &session, &second);
    roll_back_and_wait(&daemon, &session, &first);
    assert_eq!(session.ok("ls"), "a\n");
    session.post("/reset", json!({})).json(200);
    session.roll_back(&first);
    assert_eq!(session.ok("touch c; ls | xargs"), "a c\n");
    assert_eq!(session.changes(), ["added a", "added c"]);
}

#[test]
fn it_goes_with_its_checkpoint_and_with_its_sandbox() {
    let daemon = Daemon::builder().args(["--upper-max-bytes=1MiB"]).start();
    let ends: [fn(&Session, &str); 3] = [
        |session, start| drop(session.delete(&format!("/checkpoints/{start}")).json(200)),
        |session, _| drop(session.post("/reset", json!({})).json(200)),
        |session, _| {
            assert_eq!(session.run("head -c 3M /dev/zero >big; sleep 300").last()["reason"], "quota")
        },
    ];
    for end in ends {
        let (session, _) = daemon.session("");
        let start = session.checkpoint();
        roll_back_and_wait(&daemon, &session, &start);
        end(&session, &start);
        eventually("no layer is left in the store", || lower_layers(&daemon) == 0);
    }
}

#[test]
fn a_trap_of_the_old_shell_cannot_write_to_it() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    let start = session.checkpoint();
    for _ in 0..20 {
        session.ok(&format!("trap 'echo late >>{}/log' DEBUG", workspace.display()));
        session.roll_back(&start);
        assert_eq!(session.ok("ls"), "");
    }
}
