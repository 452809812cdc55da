//! What a daemon makes of all that an earlier one left.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use super::checkpoints::lower_layers;
use crate::files::client::Files;
use crate::support::images::TestImage;
use crate::support::{Builder, Daemon, Fault, host};

/// A disk image, since a state directory knows its workspaces by inode and time of birth.
const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-format-1.ext4.gz");
const FORMAT_1_IMAGES: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-format-1-images.ext4.gz");

/// A daemon whose state lies on the image `disk`, which it alone sees at `/mnt`.
fn on_disk(builder: Builder) -> Daemon {
    let builder = builder.env("EXECD_UPPER_ROOT", "/mnt/state").env("EXECD_POOL_SIZE", "0");
    builder.prelude("mount -o loop disk /mnt").start()
}

#[test]
fn a_state_directory_of_format_1_still_opens() {
    let builder = Daemon::builder();
    host(&builder.path(""), &format!("zcat {FORMAT_1} >disk"));
    let daemon = on_disk(builder);
    assert!(daemon.log().contains("undoing an interrupted commit"));
    let look =
        || daemon.in_namespace("cd /mnt/workspace; ls -A ../state/journals; grep -r '' . | sort | xargs");
    assert_eq!(look(), "./committed:host ./edited:old ./gone/x:old\n");

    let id = daemon.in_namespace("ls /mnt/state/sessions");
    let session = daemon.attach(json!({ "session_id": id.trim() }));
    assert_eq!(session.diff_names(), ["committed", "edited", ".wh.gone", "made/", "made/x"]);
    session.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
    assert_eq!(look(), "./committed:host ./edited:new ./made/x:frozen\n");
}

#[test]
fn a_state_directory_with_images_still_opens() {
    let builder = Daemon::builder();
    host(&builder.path(""), &format!("zcat {FORMAT_1_IMAGES} >disk"));
    let daemon = on_disk(builder);
    let read = |session: &str, path: &str| {
        daemon.get(&format!("/v1/isolated/session/{session}/files/download?path={path}")).text()
    };
    let start = |body| daemon.create(body).created["session_id"].as_str().unwrap().to_owned();
    assert_eq!(read(&start(json!({ "image": "app" })), "/f"), "image");

    let sandbox = daemon.get("/v1/sandboxes").json(200)["items"][0].take();
    assert_eq!(sandbox["metadata"], json!({ "a": "b" }));
    let snapshots = format!("/v1/sandboxes/{}/snapshots", sandbox["id"].as_str().unwrap());
    daemon.post(&snapshots, json!({ "name": "retained" })).json(202);
    for (snapshot, content) in [("ready", "snapshot"), ("retained", "sandbox")] {
        let session = start(json!({ "snapshot_id": snapshot }));
        assert_eq!([read(&session, "/f"), read(&session, "/kept")], [content, "image"]);
    }
}

#[test]
#[ignore = "writes the fixture, which must never change once its format is released"]
fn write_the_fixture_with_images() {
    let builder = Daemon::builder();
    host(&builder.path(""), "truncate -s 4M disk; mkfs.ext4 -q -N 1024 -I 256 -O ^has_journal disk");
    let mut daemon = on_disk(builder);
    daemon.load("app", &TestImage::of(&["file f text=image; file kept text=image"]).archive());
    let body = json!({ "image": { "uri": "app" }, "metadata": { "a": "b" } });
    let session = daemon.attach(json!({ "session_id": daemon.post("/v1/sandboxes", body).json(202)["id"] }));
    Files::of(&session).write("/f", "snapshot");
    session.post("/snapshots", json!({ "name": "ready" })).json(201);
    Files::of(&session).write("/f", "sandbox");
    // This stands in for a shutdown, which would also start the retention.
    daemon.in_namespace("cd /mnt/state/sessions/*; touch flushed; test -e sandbox.json");
    let disk = fs::File::open(format!("/proc/{}/root/mnt", daemon.pid())).unwrap();
    daemon.signal(Signal::KILL);
    rustix::fs::syncfs(&disk).unwrap();
    host(&daemon.path(""), &format!("gzip -9n <disk >{FORMAT_1_IMAGES}"));
}

#[test]
#[ignore = "writes the fixture, which must never change once its format is released"]
fn write_the_fixture() {
    let builder = Daemon::builder();
    host(&builder.path(""), "truncate -s 2M disk; mkfs.ext4 -q -I 256 -O ^has_journal disk");
    let mut daemon = on_disk(builder);
    daemon.in_namespace("mkdir -p /mnt/workspace/gone; cd /mnt/workspace; echo old | tee edited gone/x");
    let session = daemon.session_on(Path::new("/mnt/workspace"));
    session.ok("echo session >committed");
    session.commit();
    daemon.in_namespace("echo host >/mnt/workspace/committed");
    session.ok("rm -r gone; mkdir made; echo frozen >made/x");
    session.checkpoint();
    session.ok("echo new >edited");
    // This stands in for a shutdown, without which a layer is not trusted after a reboot.
    daemon.in_namespace("cd /mnt/state/sessions/*; touch flushed");
    let disk = fs::File::open(format!("/proc/{}/root/mnt", daemon.pid())).unwrap();
    let fault = Fault::inject(&daemon, "renameat2", "signal=KILL", 2);
    assert_eq!(daemon.try_post(&format!("{}/commit", session.url), json!({})), None);
    fault.end();
    daemon.signal(Signal::KILL);
    rustix::fs::syncfs(&disk).unwrap();
    host(&daemon.path(""), &format!("mkdir -p $(dirname {FORMAT_1}); gzip -9n <disk >{FORMAT_1}"));
}

#[test]
fn a_session_that_cannot_be_loaded_costs_no_frozen_layer() {
    let mut daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let (session, _) = daemon.session("");
    session.ok("touch a");
    let created = [session.fork(json!({})).remove(0).created, session.created];
    daemon.signal(Signal::KILL);
    let origins = "state/sessions/*/0/origin.json";
    host(
        &daemon.path(""),
        &format!("sed -i.whole 's/\"]}}$/\",\"lost\"]}}/' {origins}; touch state/frozen/notes"),
    );

    let mut daemon = daemon.builder.clone().start();
    daemon.attach(created[0].clone()).get("/changes").assert_error(409, "LAYER_REFUSED", "missing");
    daemon.signal(Signal::KILL);
    host(&daemon.path(""), &format!("for origin in {origins}; do mv $origin.whole $origin; done"));
    let daemon = daemon.builder.clone().start();
    assert_eq!(created.map(|created| daemon.attach(created).changes()), [["added a"]; 2]);
    assert_eq!(lower_layers(&daemon), 2, "the layer and the stranger's file");
}

#[test]
fn no_process_mount_or_cgroup_outlives_a_crash() {
    let mut daemon = Daemon::builder().prelude("").start();
    let body = json!({ "workspace": { "path": daemon.workspace("") }, "limits": { "pids": 100 } });
    let session = daemon.create(body);
    session.ok("touch a");
    session.checkpoint();
    session
        .ok("trap '' TERM HUP; for _ in {1..30}; do setsid sleep 300 >>a & done; sleep 300 & kill -STOP $!");
    let (processes, pid) = (daemon.descendants(), daemon.pid());
    let cgroups =
        || host(Path::new("/"), &format!("find /sys/fs/cgroup -name 'execd-session-{pid}-*' || true"));
    assert!(processes.len() > 30 && !cgroups().is_empty());
    // Mounts go with their namespace, so none may be in the daemon's own, which could be the host's.
    let directory = daemon.path("").display().to_string();
    assert!(!fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap().contains(&directory));

    daemon.signal(Signal::KILL);
    let _next = daemon.builder.clone().start();
    let has_mounts = |pid: &&i32| Path::new(&format!("/proc/{pid}/ns/mnt")).exists();
    assert_eq!(processes.iter().find(has_mounts), None);
    assert_eq!(cgroups(), "");
}
