//! Snapshots of sessions on an image.

use std::fs;

use serde_json::{Value, json};

use super::{LOOK, carry, count, look, on_busybox, restart, save, start_from, take};
use crate::support::images::TestImage;
use crate::support::{Daemon, Registry, assert_same, eventually, host};

const FIRST_EDITS: &str = "mkdir -p /opt/a/b /opt/gone /opt/replaced; cd /opt; echo one >a/b/f; echo old >replaced/old
    echo x >gone/x; ln a/b/f hard; ln -s a/b/f soft; mkfifo fifo; echo s >setuid; chmod 4750 setuid; rm /bin/vi
    echo secret >/opt/short-lived; chmod 700 /home; cd /";
const LATER_EDITS: &str =
    "rm -r /opt/gone /opt/replaced /opt/short-lived; mkdir /opt/replaced; echo new >/opt/replaced/new
    mv /home/user /home/moved; echo two >>/etc/group; : >/tmp/$(printf 'long%0120d' 0)";

#[test]
fn a_pushed_snapshot_unpacked_by_umoci_equals_what_the_session_saw() {
    let (daemon, registry) = (Daemon::start(), Registry::plain());
    on_busybox(&daemon);
    let workspace = daemon.workspace("mkdir d; echo kept >d/kept; echo lost >lost; ln d/kept twin");
    let first = daemon.create(json!({ "image": "busybox", "workspace": { "path": workspace } }));
    first.ok(&format!("rm lost; echo made >made; {FIRST_EDITS}; chown 1000:50 /opt/a/b/f"));
    first.checkpoint();
    first.ok("rm /opt/fifo");
    let session = start_from(&daemon, &take(&first, json!({})));
    session.ok(&format!("{LATER_EDITS}; export GREETING='a b'"));
    take(&session, json!({ "name": "ready" }));
    let seen = look(&session, "/");
    assert!(
        seen.contains("/opt/replaced/new") && seen.contains("/made") && !seen.contains("/lost"),
        "{seen}"
    );

    let push = |tag: &str| {
        let pushed =
            daemon.stream("/v1/images/push", json!({ "source": "ready", "uri": registry.uri(tag) })).finish();
        assert_eq!(pushed.last()["type"], "execution_complete", "{:?}", pushed.0);
        pushed
    };
    let pushed = push("task:ready");
    registry.download("task:ready", &format!("oci:{}:ready", daemon.path("layout").display()));
    fs::write(daemon.path("look"), LOOK).unwrap();
    let unpacked = host(
        &daemon.path(""),
        "umoci unpack --image layout:ready bundle; chroot bundle/rootfs /bin/sh <look",
    );
    assert_same(&unpacked, &seen, "umoci's tree");
    assert!(fs::read_to_string(daemon.path("bundle/config.json")).unwrap().contains("GREETING=a b"));

    let again = push("task:again");
    assert_eq!(again.last()["digest"], pushed.last()["digest"]);
    assert!(again.0.iter().all(|event| event["state"] != "done"), "{:?}", again.0);

    let other = Daemon::start();
    assert_same(
        &look(&other.create(json!({ "image": registry.uri("task:ready") })), "/"),
        &seen,
        "the pulled one",
    );
    assert_eq!(start_from(&other, &registry.uri("task:ready")).ok("echo $GREETING"), "a b\n");
}

#[test]
fn a_snapshot_outlives_its_session_its_image_and_the_daemon() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        let session = on_busybox(&daemon);
        session.ok(FIRST_EDITS);
        let (early, checkpoint) = (look(&session, "/"), session.checkpoint());
        session.ok(&format!("{LATER_EDITS}; cd /opt; plain='1 2'; export SHARED=\"it's\""));
        let late = look(&session, "/");
        let of_checkpoint = take(&session, json!({ "checkpoint_id": checkpoint }));
        take(&session, json!({ "name": "late" }));
        session.ok("rm -r /opt");
        session.delete("?purge=true").json(200);
        daemon.delete("/v1/images?uri=busybox").json(200);
        let archive = save(&daemon, "late");

        let daemon = restart(daemon);
        assert!(save(&daemon, "late") == archive, "the archive has changed with the restart");
        assert_same(&look(&start_from(&daemon, &of_checkpoint), "/"), &early, "the checkpoint's");
        let other = Daemon::builder().unprivileged(unprivileged).start();
        carry(&daemon, "late", &other);
        for daemon in [daemon, restart(other)] {
            let session = start_from(&daemon, "late");
            assert_eq!(session.created["image"], "busybox");
            assert_same(&look(&session, "/"), &late, "the last state");
            assert_eq!(session.ok("echo $PWD $plain; sh -c 'echo $SHARED$plain'"), "/opt 1 2\nit's\n");
            assert!(session.changes().is_empty());
            session.ok("rm -r /opt/a; cd /; plain=3");
            session.post("/reset", json!({})).json(200);
            assert_eq!(session.ok("cat a/b/f; echo $plain"), "one\n1 2\n");
        }
    }
}

#[test]
fn a_snapshot_shares_the_sessions_layers_until_its_last_user_goes() {
    let daemon = Daemon::start();
    let session = on_busybox(&daemon);
    session.ok("echo data >/file");
    let id = take(&session, json!({}));
    assert_eq!(host(&daemon.path("state"), "find . -name file | wc -l"), "1\n");
    session.delete("?purge=true").json(200);
    let users: Vec<_> = (0..3).map(|_| start_from(&daemon, &id)).collect();
    assert_eq!(daemon.delete(&format!("/v1/snapshots/{id}")).status, 204);
    daemon.try_create(json!({ "snapshot_id": id })).assert_error(404, "SNAPSHOT_NOT_FOUND", &id);
    for user in users {
        user.post("/reset", json!({})).json(200);
        assert_eq!(user.ok("cat /file"), "data\n");
        user.delete("?purge=true").json(200);
    }
    // The resets have refilled the pool.
    let daemon = restart(daemon);
    eventually("the layers are gone", || {
        count(&daemon, "frozen") == 0 && count(&daemon, "images/records") == 1
    });
}

#[test]
fn a_retained_session_gives_a_snapshot_after_a_restart() {
    let daemon = Daemon::start();
    let first = on_busybox(&daemon);
    first.ok(FIRST_EDITS);
    let id = take(&first, json!({}));
    let session = start_from(&daemon, &id);
    assert_eq!(daemon.delete(&format!("/v1/snapshots/{id}")).status, 204);
    session.ok(LATER_EDITS);
    let (seen, created) = (look(&session, "/"), session.created.clone());
    drop((first, session));

    let daemon = restart(daemon);
    let retained = daemon.attach(created);
    take(&retained, json!({ "name": "rescued" }));
    retained.delete("?purge=true").json(200);
    assert_same(&look(&start_from(&daemon, "rescued"), "/"), &seen, "the retained layers");
}

#[test]
fn a_long_chain_of_snapshots_is_merged() {
    let daemon = Daemon::start();
    let mut session = on_busybox(&daemon);
    session.ok(FIRST_EDITS);
    for generation in 0..3 {
        for step in 0..12 {
            session.ok(&format!("rm -f /opt/step-*; echo {step} >/opt/step-{generation}-{step}"));
            session.checkpoint();
        }
        session.ok(if generation == 1 { LATER_EDITS } else { "true" });
        let seen = look(&session, "/");
        session = start_from(&daemon, &take(&session, json!({ "name": "last" })));
        assert_same(&look(&session, "/"), &seen, &format!("generation {generation}"));
    }
    fs::write(daemon.path("last.tar"), save(&daemon, "last")).unwrap();
    let manifest: Value =
        serde_json::from_str(&host(&daemon.path(""), "tar xOf last.tar manifest.json")).unwrap();
    assert_eq!(manifest[0]["Layers"].as_array().unwrap().len(), 2);
}

#[test]
fn an_archive_that_only_claims_to_be_a_snapshot_is_refused() {
    let daemon = Daemon::start();
    let load = |path: &str, directory: &str, image: Value| {
        let mut forged = TestImage::of(&["dir w; symlink out to=/etc"]);
        let id = "00000000-0000-4000-8000-000000000000";
        let description = json!({
            "id": id, "session_id": id, "image": image, "overlays": [{ "path": path, "map_owner": false }],
            "created_at": { "secs_since_epoch": 1, "nanos_since_epoch": 0 },
        });
        forged.config["execd_snapshot"] =
            json!({ "description": description, "layers": 1, "places": [[0, directory]], "shell": [] });
        daemon.try_load("forged", &forged.archive())
    };
    for (path, directory) in [("/w", "../.."), ("/w", "/etc"), ("/", "w"), ("/a/../b", "w"), ("w", "w")] {
        load(path, directory, Value::Null).assert_error(400, "INVALID_IMAGE", "no plain path");
    }
    load("/w", "out", json!("base")).assert_error(400, "INVALID_IMAGE", "lacks the directory");
    assert_eq!(daemon.get("/v1/snapshots").json(200)["items"], json!([]));

    // Asking for an image must never give the host's root.
    load(daemon.path("w").to_str().unwrap(), "w", Value::Null).json(200);
    daemon.try_create(json!({ "image": "forged" })).assert_error(400, "INVALID_REQUEST_BODY", "snapshot_id");
}

/// podman would list such a whiteout as a file that cannot be opened.
#[test]
fn a_saved_layer_has_no_whiteout_where_nothing_lies_below() {
    let daemon = Daemon::start();
    let session = on_busybox(&daemon);
    session.ok("mkdir -p /d/e; touch /d/f /d/e/f");
    session.checkpoint();
    session.ok("rm /d/f /d/e/f /bin/vi");
    fs::write(daemon.path("saved.tar"), save(&daemon, &take(&session, json!({})))).unwrap();
    let manifest: Value =
        serde_json::from_str(&host(&daemon.path(""), "tar xOf saved.tar manifest.json")).unwrap();
    let list = format!("tar xOf saved.tar {} | tar tz | grep -F .wh. | xargs", manifest[0]["Layers"][1]);
    assert_eq!(host(&daemon.path(""), &list), "bin/.wh.vi d/.wh..wh..opq\n");
    eventually("the packed layer is gone", || count(&daemon, "images/blobs") == 1);
}

#[test]
fn a_snapshot_keeps_its_sessions_user_and_hidden_paths() {
    let (daemon, other) = (Daemon::start(), Daemon::start());
    on_busybox(&daemon);
    on_busybox(&other);
    let session = daemon.create(json!({ "image": "busybox", "uid": 7, "hide": ["/etc/group"] }));
    let probe = "id -u; id -g; cat /etc/group 2>/dev/null | wc -c";
    assert_eq!(session.ok(probe), "7\n7\n0\n");
    let id = take(&start_from(&daemon, &take(&session, json!({}))), json!({}));
    carry(&daemon, &id, &other);
    assert_eq!([&daemon, &other].map(|daemon| start_from(daemon, &id).ok(probe)), ["7\n7\n0\n"; 2]);
}

#[test]
fn the_copy_for_a_busy_session_does_not_count_against_its_cap() {
    let daemon = Daemon::builder().args(["--upper-max-bytes", "4MiB"]).start();
    let session = on_busybox(&daemon);
    session.ok("head -c 3000000 /dev/urandom >/large; sleep 600 >>/large 2>&1 &");
    assert_eq!(start_from(&daemon, &take(&session, json!({}))).ok("wc -c </large"), "3000000\n");
    session.ok("touch /more");
}
