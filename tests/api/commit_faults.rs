//! A commit is all or nothing, wherever it is killed or a call fails. strace injects the faults.

use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Daemon, Fault, RENAME, assert_same, host};

const FILL: &str =
    "mkdir -p gone/sub moved to-file kept; echo old | tee a b gone/sub/x moved/x to-file/x >to-directory";
const LOOK: &str = r"find . -printf '%P %y %m\n' | sort; grep -r '' . | sort";
const CALLS: [&str; 9] = [
    "mkdirat",
    "copy_file_range",
    "fchmod",
    "fsync",
    "fdatasync",
    "renameat",
    "renameat2",
    "rename",
    "unlinkat",
];

fn edits() -> String {
    format!(
        "rm -r b gone to-file to-directory; {RENAME} moved there; mkdir to-directory; chmod 700 kept
        echo new | tee a to-file to-directory/x >kept/x"
    )
}

/// Tries `fault` at every use of every call that a commit makes. `meddle` may change the workspace
/// between a kill and the restart. Returns how many faults struck.
fn at_every_step(fault: &str, calls: &[&str], mut meddle: impl FnMut(&Path, &mut [String; 2])) -> usize {
    let (mut daemon, mut faults) = (Daemon::builder().env("EXECD_POOL_SIZE", "0").start(), 0);
    for call in calls {
        for nth in 1.. {
            let (session, workspace) = daemon.session(FILL);
            let mut outcomes = [host(&workspace, LOOK), session.ok(&format!("{}; {LOOK}", edits()))];
            let (created, context) = (session.created.clone(), format!("{fault} at {call} {nth}"));
            let injection = Fault::inject(&daemon, call, fault, nth);
            let status = daemon.try_post(&format!("{}/commit", session.url), json!({}));
            if !injection.end() && status.is_some() {
                assert_eq!(status, Some(200), "{context}");
                break;
            }
            faults += 1;
            if status.is_none() {
                daemon.signal(Signal::KILL);
                meddle(&workspace, &mut outcomes);
                daemon = daemon.builder.clone().start();
            }
            let (session, [old, new]) = (daemon.attach(created), &outcomes);
            match status {
                // A failure to clear up leaves that to the next commit.
                Some(200) => assert!(host(&workspace, LOOK).contains("a:new"), "{context}"),
                Some(_) => assert_same(&host(&workspace, LOOK), old, &context),
                None => assert!(
                    outcomes.contains(&host(&workspace, LOOK)),
                    "{context}:\n{}",
                    host(&workspace, LOOK)
                ),
            }
            if status.is_some() || !old.contains("edited") {
                session.commit();
                assert_same(&host(&workspace, LOOK), new, &format!("committing again after {context}"));
            }
            assert_eq!(daemon.path("state/journals").read_dir().unwrap().count(), 0, "{context}");
            session.delete("?purge=true").json(200);
        }
    }
    faults
}

#[test]
fn a_kill_at_any_step_leaves_the_workspace_wholly_old_or_wholly_new() {
    assert!(at_every_step("signal=KILL", &CALLS, |_, _| {}) > 50);
}

#[test]
fn an_error_at_any_step_leaves_the_workspace_unchanged_and_the_layer_whole() {
    assert!(at_every_step("error=EIO", &CALLS, |_, _| {}) > 50);
    assert!(at_every_step("error=ENOSPC", &["mkdirat", "copy_file_range", "renameat2"], |_, _| {}) > 10);
}

#[test]
fn recovery_keeps_an_edit_made_since_the_crash() {
    let edit = |workspace: &Path, outcomes: &mut [String; 2]| {
        host(workspace, "echo edited >a");
        *outcomes = outcomes
            .each_ref()
            .map(|look| look.replace("./a:old", "./a:edited").replace("./a:new", "./a:edited"));
    };
    assert!(at_every_step("signal=KILL", &["renameat2", "fdatasync"], edit) > 5);
}
