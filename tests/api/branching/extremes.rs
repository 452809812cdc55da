//! Very deep, very wide and very sparse layers.

use serde_json::json;

use super::checkpoints::lower_layers;
use crate::support::{Daemon, Session, eventually, host};

fn nest(levels: usize, name_length: usize) -> String {
    format!(
        "python3 -Sc 'import os\nn = \"d\" * {name_length}\n\
        for _ in range({levels}): os.mkdir(n); os.chdir(n)\nopen(\"f\", \"w\")'"
    )
}

/// Deletes the session, and checks what the daemon needed at the most.
fn clean_up(session: Session, most_mib: u64) {
    let daemon = session.daemon;
    session.delete("?purge=true").json(200);
    let sessions = || daemon.path("state/sessions").read_dir().unwrap().count();
    eventually("its layers are gone", || sessions() + lower_layers(daemon) == 0);
    let peak_mib = daemon.memory_kb("VmHWM") >> 10;
    assert!(peak_mib < most_mib, "the daemon took {peak_mib} MiB");
}

/// With more arenas, the peak would depend on which thread happened to take each step, since each keeps what it frees.
fn unpooled() -> Daemon {
    Daemon::builder().env("MALLOC_ARENA_MAX", "1").args(["--pool-size", "0"]).start()
}

#[test]
fn a_directory_five_thousand_levels_deep() {
    let daemon = unpooled();
    let (session, workspace) = daemon.session("");
    session.ok(&nest(5000, 1));
    let checkpoint = session.checkpoint();
    assert_eq!(session.changes().len(), 5001);
    assert_eq!(session.diff_names().len(), 5001);
    assert_eq!(session.commit()["added"], 5001);
    session.roll_back(&checkpoint);
    session.ok("rm -r d");
    session.commit();
    assert_eq!(host(&workspace, "ls -A"), "");
    clean_up(session, 400);
}

#[test]
fn paths_that_would_fill_the_memory_are_refused() {
    let daemon = unpooled();
    let (session, _) = daemon.session("");
    session.ok(&nest(2500, 255));
    session.get("/changes").assert_error(409, "LAYER_REFUSED", "256 MiB");
    session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", "256 MiB");
    clean_up(session, 600);
}

#[test]
fn a_layer_of_many_files() {
    let daemon = unpooled();
    let (session, workspace) = daemon.session("");
    session.ok("mkdir d; seq -f d/%g 3000 | xargs touch; exec 5<d");
    session.roll_back(&session.checkpoint());
    assert_eq!((session.changes().len(), session.diff_names().len()), (3001, 3001));
    session.commit();
    assert_eq!(host(&workspace, "ls d | wc -l"), "3000\n");
    clean_up(session, 100);
}

#[test]
fn a_sparse_file_of_a_hundred_gigabytes() {
    let daemon = unpooled();
    let (session, workspace) = daemon.session("truncate -s 100G old");
    session.ok("truncate -s 100G new; echo end | tee -a old >>new; exec 5<new");
    session.roll_back(&session.checkpoint());
    assert_eq!(session.changes(), ["added new", "modified old"]);
    for format in ["tar", "patch"] {
        session.get(&format!("/diff?format={format}")).assert_error(413, "LIMIT_EXCEEDED", "diff_max_bytes");
    }
    session.commit();
    assert!(session.changes().is_empty());
    assert_eq!(host(&workspace, "tail -qc 4 new old; du -sm | cut -f1"), "end\nend\n1\n");
    assert_eq!(session.get("").json(200)["status"], "active");
    clean_up(session, 100);
}

#[test]
fn renaming_and_checkpointing_cannot_outgrow_the_cap() {
    let daemon = Daemon::builder().args(["--upper-max-bytes", "3MiB"]).start();
    let (session, _) = daemon.session("mkdir a; head -c 2M /dev/zero >a/big");
    session.ok("mv a b");
    session.checkpoint();
    session.ok("mv b c");
    session.post("/checkpoints", json!({})).assert_error(413, "LIMIT_EXCEEDED", "past their cap");
    assert_eq!(session.ok("wc -c <c/big"), "2097152\n");
}
