//! Snapshots of sessions on the host's root.

use std::fs;

use serde_json::json;

use super::{carry, count, look, restart, start_from, take};
use crate::support::{Daemon, assert_same, eventually, host};

const FILES: &str =
    "mkdir -p d/e old closed; echo a >d/a; echo b >d/e/b; echo o >old/o; echo gone >gone; ln d/a twin
    ln -s d/a link; mkfifo fifo; echo c >closed/c; chmod 400 closed/c; chmod 500 closed";
const EDITS: &str =
    "rm gone; rm -r old; mkdir old; echo n >old/n; echo more >>d/e/b; mv d/e moved; chmod 750 d";

#[test]
fn sessions_see_the_workspace_as_it_was_here_and_on_another_daemon() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        let (session, workspace) = daemon.session(FILES);
        session.ok(EDITS);
        let seen = look(&session, ".");
        let taken = session.post("/snapshots", json!({ "name": "work" })).json(201);
        assert_eq!((&taken["paths"], taken.get("image")), (&json!([workspace]), None));
        session.delete("?purge=true").json(200);
        host(&workspace, "rm -r d; echo later >later");

        let daemon = restart(daemon);
        assert_same(&look(&start_from(&daemon, "work"), "."), &seen, "after edits of the workspace");
        fs::remove_dir_all(&workspace).unwrap();
        let other = Daemon::builder().unprivileged(unprivileged).start();
        carry(&daemon, "work", &other);
        for daemon in [&daemon, &other] {
            let session = start_from(daemon, taken["snapshot_id"].as_str().unwrap());
            assert_eq!(session.created["snapshot_id"], taken["snapshot_id"]);
            assert_same(&look(&session, "."), &seen, "without the workspace");
            session.ok("echo new >new; rm twin");
            assert_eq!(session.changes(), ["added new", "deleted twin"]);
            assert_eq!(session.diff_names(), ["new", ".wh.twin"]);
            let refused = session.post("/commit", json!({}));
            assert!(
                (400..500).contains(&refused.status) && refused.text().contains("snapshot"),
                "{}",
                refused.text()
            );
            assert_eq!(session.fork(json!({}))[0].ok("cat new d/a"), "new\na\n");
            assert_eq!(
                start_from(daemon, &take(&session, json!({})))
                    .ok("cat new d/a; ls twin || :")
                    .lines()
                    .count(),
                3
            );
        }
        assert!(!workspace.exists());
    }
}

#[test]
fn the_copy_leaves_out_what_the_session_could_not_see() {
    let daemon = Daemon::builder().env("EXECD_UPPER_ROOT", "{dir}/top/state").start();
    let top = daemon.path("top");
    host(&top, "mkdir hidden inner; echo h >hidden/h; echo k >key; echo i >inner/i; echo t >t");
    let session = daemon.create(json!({
        "overlays": [{ "path": top }, { "path": top.join("inner"), "persist": false }],
        "hide": [top.join("hidden"), top.join("key")],
    }));
    session.ok("echo j >inner/j");
    let id = take(&session, json!({}));
    let other = Daemon::start();
    carry(&daemon, &id, &other);
    for daemon in [&daemon, &other] {
        let listed = start_from(daemon, &id).ok("find . -mindepth 1 -printf '%P\\n' | sort | xargs");
        assert_eq!(listed, "hidden inner inner/i inner/j state t\n");
    }
}

#[test]
fn a_request_can_give_a_snapshots_overlay_settings_and_add_mounts() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("echo old >f; chown -R 1000:1000 .");
    let session = daemon.create(json!({ "workspace": { "path": workspace, "map_owner": true } }));
    let id = take(&session, json!({}));
    host(&workspace, "echo new >f");
    let added = daemon.workspace("echo host >g");
    let overlays = json!([{ "path": workspace, "persist": { "retain_seconds": 60 } }, { "path": added }]);
    let session = daemon.create(json!({ "snapshot_id": id, "overlays": overlays }));
    assert_eq!(session.ok(&format!("echo more >>f; cat f; echo own >{added:?}/g")), "old\nmore\n");
    session.commit();
    assert_eq!(host(&added, &format!("cat g {workspace:?}/f")), "own\nnew\n");
    session.delete("").json(200);
    assert_eq!(start_from(&daemon, &take(&session, json!({}))).ok("cat f"), "old\nmore\n");

    let request = json!({ "snapshot_id": id, "workspace": { "path": workspace, "mode": "rw" } });
    daemon.try_create(request).assert_error(400, "INVALID_REQUEST_BODY", "is in the snapshot");
    let request = json!({ "snapshot_id": id, "image": "busybox" });
    daemon.try_create(request).assert_error(400, "INVALID_REQUEST_BODY", "not both");
}

#[test]
fn a_snapshot_that_cannot_be_taken_says_why_and_leaves_nothing() {
    let daemon = Daemon::builder().env("EXECD_UPPER_TOTAL_MAX_BYTES", "1MiB").start();
    let refuses = |create, body, status, code, cause| {
        daemon.create(create).post("/snapshots", body).assert_error(status, code, cause);
    };
    let large = json!({ "workspace": { "path": daemon.workspace("head -c 2000000 /dev/urandom >large") } });
    refuses(large.clone(), json!({}), 429, "LIMIT_EXCEEDED", "upper_total_max_bytes");
    refuses(large.clone(), json!({ "checkpoint_id": "x" }), 404, "CHECKPOINT_NOT_FOUND", "x");
    refuses(large.clone(), json!({ "checkpoint": "x" }), 400, "INVALID_REQUEST_BODY", "unknown field");
    for name in [String::new(), "a\nb".into(), "n".repeat(257)] {
        refuses(large.clone(), json!({ "name": name }), 400, "INVALID_REQUEST_BODY", "name");
    }
    let direct = json!({ "workspace": { "path": daemon.workspace(""), "mode": "rw" } });
    refuses(direct, json!({}), 400, "INVALID_REQUEST_BODY", "overlay");
    refuses(json!({ "workspace": { "path": "/" } }), json!({}), 400, "INVALID_REQUEST_BODY", "whole host");
    let (session, workspace) = daemon.session("");
    fs::remove_dir(workspace).unwrap();
    session.post("/snapshots", json!({})).assert_error(409, "LAYER_REFUSED", "workspace");
    daemon.post("/v1/sandboxes/none/snapshots", json!({})).assert_error(404, "SANDBOX_NOT_FOUND", "none");

    assert_eq!(daemon.get("/v1/snapshots").json(200)["items"], json!([]));
    eventually("the copy is gone", || count(&daemon, "frozen") == 0);
}

#[test]
fn simultaneous_copies_share_the_total() {
    let daemon = Daemon::builder().env("EXECD_UPPER_TOTAL_MAX_BYTES", "6MiB").start();
    let files = "for n in $(seq 100); do head -c 40000 /dev/urandom >$n; done";
    let sessions: Vec<_> = (0..4).map(|_| daemon.session(files).0).collect();
    let statuses = std::thread::scope(|scope| {
        let requests: Vec<_> = sessions
            .iter()
            .map(|session| scope.spawn(|| session.post("/snapshots", json!({})).status))
            .collect();
        requests.into_iter().map(|request| request.join().unwrap()).collect::<Vec<_>>()
    });
    assert!(statuses.iter().filter(|status| **status == 429).count() >= 3, "{statuses:?}");
}
