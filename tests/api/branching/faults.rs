//! A checkpoint or fork loses nothing, wherever it is killed or a call fails. strace or a small disk injects the faults.

use rustix::process::Signal;
use serde_json::json;

use super::checkpoints::lower_layers;
use crate::support::{Daemon, Fault, eventually};

const CHANGES: [&str; 6] = ["modified a", "deleted b", "deleted d", "deleted d/x", "added e", "added e/x"];
/// A checkpoint freezes the top layer, or copies it if a process holds it. Each way with its calls.
const WAYS: [(&str, &[&str]); 2] = [
    ("", &["mkdir", "fsetxattr", "utimensat", "fchmod", "linkat", "renameat2"]),
    ("exec 5<a", &["mkdir", "mkdirat", "copy_file_range", "mknodat", "fsetxattr", "fchmod"]),
];

/// Returns how many faults struck.
fn at_every_step(fault: &str) -> usize {
    let (mut daemon, mut faults) = (Daemon::builder().env("EXECD_POOL_SIZE", "0").start(), 0);
    let workspace = daemon.workspace("mkdir d; touch a b d/x");
    for (holder, call) in WAYS.iter().flat_map(|(holder, calls)| calls.iter().map(move |call| (holder, call)))
    {
        for nth in 1.. {
            let (session, context) =
                (daemon.session_on(&workspace), format!("{fault} at {call} {nth} {holder}"));
            // This gives the layer a ledger to hand on.
            session.commit();
            session.ok("echo 1 >a");
            let earlier = session.checkpoint();
            session.ok(&format!("rm b; mv d e; echo 2 >a; {holder}"));
            let injection = Fault::inject(&daemon, call, fault, nth);
            let status = daemon.try_post(&format!("{}/checkpoints", session.url), json!({}));
            let has_failed = injection.end();
            // A kill may also strike just after the reply.
            let status = status.filter(|_| daemon.try_post("/ping", json!({})).is_some());
            let (has_struck, created) = (has_failed || status.is_none(), session.created);
            if status.is_none() {
                daemon.signal(Signal::KILL);
                daemon = daemon.builder.clone().start();
            }
            let session = daemon.attach(created);
            assert_eq!(session.changes(), CHANGES, "{context}");
            if status.is_some() {
                let listed = session.get("/checkpoints").json(200)["checkpoints"].as_array().unwrap().clone();
                assert_eq!(listed.len(), 1 + usize::from(status == Some(201)), "{context}");
                session.ok("echo 3 >>a");
                let later = session.checkpoint();
                let taken = listed.get(1).map(|taken| (taken["checkpoint_id"].as_str().unwrap(), "2\ne/x\n"));
                for (checkpoint, seen) in
                    [(&*earlier, "1\nd/x\n"), (&later, "2\n3\ne/x\n")].into_iter().chain(taken)
                {
                    session.roll_back(checkpoint);
                    assert_eq!(session.ok("echo \"$(<a)\"; echo */*"), seen, "{context}");
                }
            }
            session.delete("?purge=true").json(200);
            eventually("its layers are freed", || lower_layers(&daemon) == 0);
            if !has_struck {
                assert_eq!(status, Some(201), "{context}");
                break;
            }
            faults += 1;
        }
    }
    faults
}

#[test]
fn a_kill_at_any_step_of_a_checkpoint_keeps_the_layers() {
    assert!(at_every_step("signal=KILL") > 12);
}

#[test]
fn an_error_at_any_step_of_a_checkpoint_leaves_the_session_as_it_was() {
    for fault in ["error=EIO", "error=ENOSPC"] {
        assert!(at_every_step(fault) > 12);
    }
}

#[test]
fn a_full_disk_fails_a_checkpoint_and_nothing_else() {
    let daemon = Daemon::builder().prelude("mkdir state; mount -t tmpfs -o size=1M none state").start();
    let (session, _) = daemon.session("");
    session.ok("echo 1 >a; ! cat /dev/zero >filler");
    assert!(session.post("/checkpoints", json!({})).text().contains("No space"));
    session.ok("rm filler");
    session.roll_back(&session.checkpoint());
    assert_eq!(session.ok("ls; cat a"), "a\n1\n");
}

#[test]
fn a_disk_that_fills_during_a_fork_makes_all_of_them_or_none() {
    let builder = Daemon::builder().env("EXECD_POOL_SIZE", "0");
    let daemon = builder.prelude("mkdir state; mount -t tmpfs -o size=1M none state").start();
    let (session, _) = daemon.session("");
    session.ok("touch a");
    let request = json!({ "checkpoint_id": session.checkpoint(), "count": 3 });
    let live = || daemon.get("/v1/isolated/sessions").json(200)["sessions"].as_array().unwrap().len();
    let stored = format!("ls {}", daemon.path("state/sessions").display());
    let filler = daemon.path("state/filler").display().to_string();
    daemon.in_namespace(&format!("cat /dev/zero >{filler} || true"));
    // Each round frees one more page, so that each write in turn is the one that fails.
    loop {
        let reply = session.post("/fork", request.clone());
        if reply.status == 201 {
            break;
        }
        assert!(reply.text().contains("No space"), "{}", reply.text());
        assert_eq!(live(), 1);
        eventually("their layers are freed", || daemon.in_namespace(&stored).lines().count() == 1);
        daemon.in_namespace(&format!("truncate -s -4096 {filler}"));
    }
    assert_eq!(live(), 4);
}
