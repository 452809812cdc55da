//! The users of a container whose daemon is not root.

use rustix::process::Signal;
use serde_json::json;

use super::{AS_NOBODY, allowing, container};
use crate::files::client::Files;
use crate::support::{FIRST_SUBORDINATE_ID, UNPRIVILEGED, eventually, host};

/// A directory and a file that only `nobody` can read, and a link to the file.
const PRIVATE_FILES: &str =
    "mkdir -m 700 d; echo secret >d/f; chmod 600 d/f; ln d/f d/g; chown -R 65534:65534 d";

#[test]
fn other_users_files_go_through_every_operation() {
    let daemon = allowing().with_subordinate_ids().start();
    assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["container_users"]["state"], "active");
    let workspace = daemon.workspace("echo old >mine");
    let session = container(&daemon, json!({ "overlays": [{ "path": workspace }] }));
    assert_eq!(session.ok("id -u; stat -c %u mine; runuser -u nobody -- id -u"), "0\n0\n65534\n");
    session.ok(&format!("{PRIVATE_FILES}; chown 7 ."));
    assert_eq!(session.changes(), ["modified .", "added d", "added d/f", "added d/g"]);
    assert!(std::fs::read_to_string(session.save_patch()).unwrap().contains("+secret"));

    let files = Files::of(&session);
    files.write("d/uploaded", "text\n");
    assert_eq!((files.read("d/f"), &files.info("d/f")["owner"]), ("secret\n".into(), &json!("nobody")));

    let describe = "stat -c '%n %u %a %h' . d/*; cat d/f";
    let expected = ". 7 755 3\nd/f 65534 600 2\nd/g 65534 600 2\nd/uploaded 0 644 1\nsecret\n";
    let without_root_links = |text: String| text.replacen(". 7 755 1", ". 7 755 3", 1);
    let rotated = session.checkpoint();
    // With a file open for writing, a checkpoint is a copy.
    session.ok(&format!("exec 3>>mine; {AS_NOBODY} touch d/f; rm d/g; ln d/f d/g"));
    for checkpoint in [session.checkpoint(), rotated] {
        let fork = session.fork(json!({ "checkpoint_id": checkpoint })).remove(0);
        assert_eq!(without_root_links(fork.ok(describe)), expected);
        fork.delete("").json(200);
    }

    session.ok("exec 3>&-; chown 0 .");
    session.commit();
    assert_eq!(
        host(&workspace, "stat -c %u d/f d/uploaded"),
        format!("{}\n{UNPRIVILEGED}\n", FIRST_SUBORDINATE_ID + 65533)
    );
    session.delete("").json(200);
    let others = format!("find state ! -uid {UNPRIVILEGED} 2>&1 || :");
    eventually("the layers are removed", || host(&daemon.path(""), &others).is_empty());
}

#[test]
fn other_users_files_count_against_the_cap() {
    let daemon =
        allowing().with_subordinate_ids().with_own_disk().args(["--upper-max-bytes", "4MiB"]).start();
    let session = container(&daemon, json!({}));
    session.ok(PRIVATE_FILES);
    assert_eq!(session.run(&format!("{AS_NOBODY} fallocate -l 6M d/big")).last()["reason"], "quota");
}

#[test]
fn a_session_may_start_as_any_user_in_the_range() {
    let daemon = allowing().with_subordinate_ids().start();
    let mount = json!([{ "path": daemon.workspace("chmod 777 .") }]);
    let session = container(&daemon, json!({ "overlays": mount, "uid": 1234 }));
    Files::of(&session).write("uploaded", "");
    session.ok("umask 077; export KEPT=1; touch made");
    assert_eq!(session.fork(json!({}))[0].ok("stat -c %u made uploaded; echo $KEPT"), "1234\n1234\n1\n");

    let own = container(&daemon, json!({ "uid": UNPRIVILEGED }));
    assert_eq!(own.ok("touch f; stat -c %u ."), format!("{UNPRIVILEGED}\n"));
    let beyond = json!({ "overlays": mount, "profile": "container", "uid": 70000 });
    daemon.try_create(beyond).assert_error(503, "NOT_SUPPORTED", "65537 uids");
}

#[test]
fn a_transfer_in_progress_does_not_outlive_the_daemon() {
    let mut daemon = allowing().with_subordinate_ids().start();
    let session =
        container(&daemon, json!({ "overlays": [{ "path": daemon.workspace("chmod 777 .") }], "uid": 7 }));
    let transfer = Files::of(&session).begin_upload("f", &[0; 1 << 20]);
    let mut helpers = Vec::new();
    eventually("the upload has begun", || {
        helpers = daemon.descendants_named("files");
        !helpers.is_empty()
    });
    daemon.signal(Signal::KILL);
    let is_running = |pid: &i32| std::fs::read_link(format!("/proc/{pid}/exe")).is_ok();
    eventually("its process has ended", || !helpers.iter().any(is_running));
    drop(transfer);
}

#[test]
fn without_a_range_there_is_one_user_and_the_daemon_says_so() {
    let daemon = allowing().unprivileged(true).start();
    let users = daemon.get("/v1/isolated/capabilities").json(200)["container_users"].clone();
    assert!(users["state"] == "unsupported" && users["message"].as_str().unwrap().contains("/etc/subuid"));
    let session = container(&daemon, json!({}));
    assert_eq!(session.ok("touch f; id -u; stat -c %u f"), "0\n0\n");
    session.fails(&format!("{AS_NOBODY} true || false"));
    let other = json!({ "workspace": { "path": daemon.workspace("") }, "profile": "container", "uid": 7 });
    daemon.try_create(other).assert_error(503, "NOT_SUPPORTED", "/etc/subuid");
}
