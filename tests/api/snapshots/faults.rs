//! A snapshot is whole or absent, whenever the daemon or the host goes down.

use serde_json::json;

use super::{count, look, on_busybox, restart, start_from, take};
use crate::support::{Daemon, Fault, assert_same, eventually, host};

/// Checks each listed snapshot, and deletes it. Returns how many there were.
fn check_and_delete(daemon: &Daemon, context: &str) -> usize {
    let listed = daemon.get("/v1/snapshots").json(200)["items"].take();
    for id in listed.as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap()) {
        let session = start_from(daemon, id);
        assert_eq!(session.ok("cat a b; echo $x"), "a\nb\n1\n", "{context}");
        session.delete("?purge=true").json(200);
        assert_eq!(daemon.delete(&format!("/v1/snapshots/{id}")).status, 204, "{context}");
    }
    listed.as_array().unwrap().len()
}

/// Has `fault` strike at each use of `calls` by a snapshot or its deletion. Returns how often it struck.
fn at_every_step(fault: &str, calls: &[&str], is_deletion: bool) -> usize {
    let mut daemon = Daemon::builder().env("EXECD_POOL_SIZE", "0").start();
    let mut faults = 0;
    for call in calls {
        for nth in 1.. {
            let context = format!("{fault} at {call} {nth}");
            let (session, _) = daemon.session("echo a >a");
            session.ok("echo b >b; x=1");
            let (url, mut id) = (session.url.clone(), None);
            if is_deletion {
                id = Some(take(&session, json!({})));
                session.delete("?purge=true").json(200);
            }
            let injected = Fault::inject(&daemon, call, fault, nth);
            let status = match &id {
                Some(id) => daemon.try_delete(&format!("/v1/snapshots/{id}")),
                None => daemon.try_post(&format!("{url}/snapshots"), json!({})),
            };
            injected.end();
            daemon = restart(daemon);
            let found = check_and_delete(&daemon, &context);
            match status {
                Some(201) => assert_eq!(found, 1, "{context}"),
                Some(_) => assert_eq!(found, 0, "{context}"),
                None => {}
            }
            daemon.delete(&format!("{url}?purge=true"));
            let leftovers =
                || ["frozen", "images/records", "images/snapshots"].map(|name| count(&daemon, name));
            eventually(&format!("nothing is left after {context}"), || leftovers() == [0; 3]);
            if matches!(status, Some(201 | 204)) {
                break;
            }
            faults += 1;
        }
    }
    faults
}

#[test]
fn a_kill_at_any_step_leaves_a_snapshot_whole_or_absent() {
    assert!(at_every_step("signal=KILL", &["renameat2", "copy_file_range", "fsync"], false) > 10);
}

#[test]
fn a_kill_at_any_step_of_a_deletion_leaves_the_snapshot_whole_or_absent() {
    assert!(at_every_step("signal=KILL", &["/^unlink(at)?$", "fsync"], true) > 1);
}

#[test]
fn a_snapshot_that_cannot_be_flushed_is_not_acknowledged() {
    assert!(at_every_step("error=EIO", &["fsync"], false) > 5);
}

/// A copy of the disk has only what the filesystem has written to it, as after a loss of power.
#[test]
fn an_acknowledged_snapshot_survives_a_crash_of_the_host() {
    let prelude = "mkdir -p disk; test -e image || { truncate -s 96M image; mkfs.ext4 -q image; }
        mount -o loop,commit=600 image disk; rm -f disk/state/images/boot_id";
    let mut daemon = Daemon::builder().prelude(prelude).env("EXECD_UPPER_ROOT", "{dir}/disk/state").start();
    // A few files are flushed one by one, and many with their filesystem.
    for files in [3, 200] {
        let session = on_busybox(&daemon);
        session.ok(&format!(
            "mkdir /d; rm /bin/vi; for n in $(seq {files}); do echo $n >/d/$n; done; ln -s 1 /d/link"
        ));
        let (id, seen) = (take(&session, json!({})), look(&session, "/"));
        daemon.in_namespace(&format!("cd {:?}; cp image copy; mv copy image", daemon.path("")));
        daemon = restart(daemon);
        assert_same(&look(&start_from(&daemon, &id), "/"), &seen, "after the crash");
    }
}

#[test]
fn a_session_that_a_crash_of_the_host_took_keeps_no_snapshot() {
    let mut daemon = Daemon::builder().env("EXECD_POOL_SIZE", "0").start();
    let id = take(&daemon.session("echo a >a").0, json!({}));
    daemon.signal(rustix::process::Signal::KILL);
    host(&daemon.path("state"), r#"sed -i 's/"boot_id":"/&earlier/' sessions/*/session.json"#);
    let daemon = restart(daemon);
    assert_eq!(daemon.delete(&format!("/v1/snapshots/{id}")).status, 204);
    eventually("its layer is gone", || count(&daemon, "frozen") == 0);
}

#[test]
fn a_damaged_snapshot_can_be_deleted() {
    let daemon = Daemon::start();
    let id = take(&daemon.session("echo a >a").0, json!({}));
    host(&daemon.path("state"), "rm -r frozen/*");
    let daemon = restart(daemon);
    assert!(daemon.log().contains(&id));
    assert_eq!(daemon.delete(&format!("/v1/snapshots/{id}")).status, 204);
    assert_eq!(count(&daemon, "images/snapshots"), 0);
}
