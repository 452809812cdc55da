//! Checkpoints, rollbacks and resets neither hide a conflict nor make one up.

use serde_json::json;

use super::strategies::carefully;
use crate::support::{Daemon, UNPRIVILEGED, each_identity, host, tree};

/// The second makes a checkpoint copy the layer, instead of freezing it.
const HOLDERS: [&str; 2] = ["", "exec 5<."];

#[test]
fn a_file_that_the_session_made_before_a_checkpoint_is_no_conflict() {
    each_identity(|daemon, uid_mode| {
        for holder in HOLDERS {
            let workspace = daemon.workspace("");
            let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
            session.ok(&format!("echo 1 >edited; echo 22 >moved; {holder}"));
            session.roll_back(&session.checkpoint());
            session.ok("echo 2 >>edited; mv moved there");
            host(&workspace, "touch unrelated");
            carefully(&session).json(200);
            assert_eq!(tree(&workspace), "edited there unrelated\n");
        }
    });
}

#[test]
fn a_deletion_from_the_workspace_is_noticed_through_a_checkpoint() {
    each_identity(|daemon, uid_mode| {
        for holder in HOLDERS {
            let workspace = daemon.workspace("mkdir d; touch a d/x");
            let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
            session.ok(&format!("echo 1 >>a; rm d/x; {holder}"));
            let checkpoint = session.checkpoint();
            host(&workspace, "rm -r a d");
            session.roll_back(&checkpoint);
            assert_eq!(session.ok("ls d"), "");
            assert_eq!(carefully(&session).json(409)["conflicts"], json!(["a"]));
        }
    });
}

#[test]
fn what_a_rollback_brings_back_is_as_old_as_its_checkpoint() {
    let daemon = Daemon::start();
    for route in ["/reset", "/commit"] {
        let (session, workspace) = daemon.session("mkdir d; touch a d/old");
        let start = session.checkpoint();
        session.ok("echo session >a; rm -r d; mkdir d; sleep .02");
        let stale = session.checkpoint();
        session.roll_back(&start);
        host(&workspace, "echo host | tee a >d/unseen; sleep .02");
        session.post(route, json!({})).json(200);
        session.roll_back(&stale);
        assert_eq!(carefully(&session).json(409)["conflicts"], json!(["a"]), "{route}");
        session.commit();
        assert_eq!(tree(&workspace), "a d d/unseen\n", "{route}");
    }
}

#[test]
fn a_sessions_own_commits_are_no_conflict_after_a_rollback() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("touch a b c");
    session.ok("echo 1 | tee -a a b");
    let checkpoint = session.checkpoint();
    session.ok("rm a; echo 2 | tee b c");
    carefully(&session).json(200);
    session.roll_back(&checkpoint);
    session.ok("echo 3 >c");
    carefully(&session).json(200);
    assert_eq!(host(&workspace, "cat a b c"), "1\n1\n3\n");
}

#[test]
fn a_workspace_that_lies_on_an_overlay_is_committed_to() {
    for unprivileged in [false, true] {
        let prelude = format!(
            "mkdir -p image/w/d/s image/w/g upper work root; echo 0 | tee image/w/{{a,b,d/s/x}} >image/w/g/y
            chown -R {0}:{0} image upper; mount -t overlay -o lowerdir=image,upperdir=upper,workdir=work none root",
            if unprivileged { UNPRIVILEGED } else { 0 }
        );
        let daemon = Daemon::builder().unprivileged(unprivileged).prelude(&prelude).start();
        let workspace = daemon.path("root/w");
        let session = daemon.session_on(&workspace);
        session.ok("echo 1 >>a; rm -r b g; mv d e; mkdir g");
        let fork = session.fork(json!({})).remove(0);
        carefully(&fork).json(200);
        assert!(session.changes().is_empty());
        fork.ok("rm -r g; echo 2 >>a");
        carefully(&fork).json(200);
        let look = format!("cd {}; {{ find . | sort; cat a; }} | xargs", workspace.display());
        assert_eq!(daemon.in_namespace(&look), ". ./a ./e ./e/s ./e/s/x 0 1 2\n");
    }
}
