//! A commit is all or nothing, wherever it is killed or a call fails. strace injects the faults.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Daemon, Fault, assert_same, host};

const FILL: &str =
    "mkdir -p gone/sub moved to-file kept; echo old | tee a b gone/sub/x moved/x to-file/x >to-directory";
const EDITS: &str = "rm -r b gone to-file to-directory; mv moved there; mkdir to-directory; chmod 700 kept
    echo new | tee a to-file to-directory/x >kept/x";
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

/// A line for each path, with its mode and content.
pub fn look(root: &Path) -> String {
    let (mut lines, mut unvisited) = (Vec::new(), vec![root.to_owned()]);
    while let Some(path) = unvisited.pop() {
        unvisited.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
        let (mode, content) = (path.metadata().unwrap().mode(), fs::read_to_string(&path));
        let name = path.strip_prefix(root).unwrap().display();
        lines.push(format!("{mode:o} ./{name}:{}", content.unwrap_or_default().trim()));
    }
    lines.sort();
    lines.join("\n")
}

fn edited_session(daemon: &Daemon) -> (Value, PathBuf) {
    let (session, workspace) = daemon.session(FILL);
    session.ok(EDITS);
    (session.created, workspace)
}

/// Tries `fault` at every use of every call that a commit makes. With `meddle`, a file is edited
/// between a kill and the restart. Returns how many faults struck.
fn at_every_step(fault: &str, calls: &[&str], meddle: bool) -> usize {
    let (mut daemon, mut faults) = (Daemon::builder().env("EXECD_POOL_SIZE", "0").start(), 0);
    let model = daemon.workspace(FILL);
    let old = look(&model);
    host(&model, EDITS);
    let new = look(&model);
    for call in calls {
        // A session serves until its commit stands, so each try also shows that the last did no harm.
        let mut uncommitted = None;
        for nth in 1.. {
            let (created, workspace) = uncommitted.take().unwrap_or_else(|| edited_session(&daemon));
            let context = format!("{fault} at {call} {nth}");
            let injection = Fault::inject(&daemon, call, fault, nth);
            let status =
                daemon.try_post(&format!("{}/commit", daemon.attach(created.clone()).url), json!({}));
            if !injection.end() && status.is_some() {
                assert_eq!(status, Some(200), "{context}");
                assert_same(&look(&workspace), &new, &context);
                break;
            }
            faults += 1;
            if status.is_none() {
                daemon.signal(Signal::KILL);
                if meddle {
                    fs::write(workspace.join("a"), "edited").unwrap();
                }
                daemon = daemon.builder.clone().start();
            }
            let (session, found) = (daemon.attach(created.clone()), look(&workspace));
            match status {
                None if meddle => {
                    let edit =
                        |look: &str| look.replace("./a:old", "./a:edited").replace("./a:new", "./a:edited");
                    assert!([edit(&old), edit(&new)].contains(&found), "{context}:\n{found}");
                    continue;
                }
                None if found != old => assert_same(&found, &new, &context),
                // A failure to clear up leaves that to the next commit.
                Some(200) => assert!(new.lines().all(|line| found.contains(line)), "{context}:\n{found}"),
                _ => {
                    assert_same(&found, &old, &context);
                    assert_eq!(daemon.path("state/journals").read_dir().unwrap().count(), 0, "{context}");
                    uncommitted = Some((created, workspace));
                    continue;
                }
            }
            session.commit();
            assert_same(&look(&workspace), &new, &format!("committing again after {context}"));
            assert_eq!(daemon.path("state/journals").read_dir().unwrap().count(), 0, "{context}");
            session.delete("?purge=true").json(200);
        }
    }
    faults
}

#[test]
fn a_kill_at_any_step_leaves_the_workspace_wholly_old_or_wholly_new() {
    assert!(at_every_step("signal=KILL", &CALLS, false) > 50);
}

#[test]
fn an_error_at_any_step_leaves_the_workspace_unchanged_and_the_layer_whole() {
    assert!(at_every_step("error=EIO", &CALLS, false) > 50);
    assert!(at_every_step("error=ENOSPC", &["mkdirat", "copy_file_range", "renameat2"], false) > 10);
}

#[test]
fn recovery_keeps_an_edit_made_since_the_crash() {
    assert!(at_every_step("signal=KILL", &["renameat2", "fdatasync"], true) > 5);
}

#[test]
fn an_undo_does_not_pass_for_a_newer_change_once_the_daemon_has_looked_at_the_workspace() {
    let mut daemon = Daemon::start();
    let (created, workspace) = edited_session(&daemon);
    // By then `kept` has its new file and mode.
    let injection = Fault::inject(&daemon, "renameat2", "signal=KILL", 4);
    let url = format!("{}/commit", daemon.attach(created.clone()).url);
    assert_eq!(daemon.try_post(&url, json!({})), None);
    injection.end();
    daemon.signal(Signal::KILL);
    let daemon = daemon.builder.clone().start();

    // A checkpoint that must copy measures the layer, and notes the directories that it has written in.
    let other = daemon.session_on(&workspace);
    other.ok("touch kept/other; sleep 1000 >/dev/null 2>&1 &");
    other.checkpoint();
    let report = daemon.attach(created).post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
    assert!(look(&workspace).contains("40700 ./kept:"), "{report}");
}
