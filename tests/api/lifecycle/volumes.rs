//! The host's directories and named volumes.

use serde_json::{Value, json};

use super::{create, start, try_create};
use crate::support::{Daemon, eventually};

/// A request with one volume, at `/data`.
fn with(mut volume: Value) -> Value {
    volume["name"] = "data".into();
    volume["mountPath"] = "/data".into();
    json!({ "volumes": [volume] })
}

#[test]
fn a_host_volume_is_a_bind_under_the_allowlist() {
    let daemon = start(Daemon::builder().env("EXECD_ALLOWED_WRITABLE", "{dir}"));
    let directory = daemon.workspace("mkdir part; echo text >part/file");
    let host = json!({ "path": directory });
    create(&daemon, with(json!({ "host": host }))).ok("echo written >/data/new");
    assert_eq!(std::fs::read_to_string(directory.join("new")).unwrap(), "written\n");
    let part = create(&daemon, with(json!({ "host": host, "subPath": "part", "readOnly": true })));
    assert_eq!(part.ok("cat /data/file; ! touch /data/file"), "text\n");

    for (volume, cause) in [
        (json!({ "host": { "path": "/etc" } }), "allowed_writable"),
        (json!({ "host": { "path": daemon.path("state") } }), "the daemon's own files"),
        (json!({ "host": host, "subPath": "../state" }), "subPath"),
        (json!({ "host": host, "pvc": { "claimName": "a" } }), "exactly one"),
        (json!({ "ossfs": {} }), "ossfs"),
        (json!({ "pvc": { "claimName": "../sessions" } }), "claimName"),
        (json!({ "pvc": { "claimName": "a", "storage": "1Gi" } }), "pvc.storage"),
        (json!({ "pvc": { "claimName": "a", "createIfNotExists": false } }), "does not exist"),
    ] {
        let reply = try_create(&daemon, with(volume));
        assert!(reply.status == 400 && reply.text().contains(cause), "{cause}: {}", reply.text());
    }
}

#[test]
fn a_named_volume_is_shared_and_outlives_its_sandboxes() {
    for unprivileged in [false, true] {
        let daemon =
            start(Daemon::builder().unprivileged(unprivileged).env("EXECD_ALLOWED_WRITABLE", "{dir}"));
        let claim = json!({ "claimName": "cache" });
        let first = create(&daemon, with(json!({ "pvc": claim, "subPath": "a/b" })));
        first.ok(&format!(
            "echo kept >/data/file; ln -s {} /data/out; ln -s . /data/in",
            daemon.path("home").display()
        ));
        daemon.delete(&first.url).json(204);
        assert_eq!(create(&daemon, with(json!({ "pvc": claim }))).ok("cat /data/a/b/file"), "kept\n");

        for link in ["a/b/out", "a/b/out/new", "a/b/in"] {
            assert_eq!(
                try_create(&daemon, with(json!({ "pvc": claim, "subPath": link }))).status,
                400,
                "{link}"
            );
        }
        assert!(!daemon.path("home/new").exists());
    }
}

#[test]
fn a_temporary_volume_goes_with_its_last_sandbox() {
    let mut daemon = start(Daemon::builder());
    let claim = |name| with(json!({ "pvc": { "claimName": name, "deleteOnSandboxTermination": true } }));
    let lasting = create(&daemon, with(json!({ "pvc": { "claimName": "lasting" } })));
    daemon.delete(&lasting.url).json(204);
    daemon.delete(&create(&daemon, claim("lasting")).url).json(204);

    let (first, second) = (create(&daemon, claim("brief")), create(&daemon, claim("brief")));
    first.ok("touch /data/file");
    daemon.delete(&first.url).json(204);
    second.ok("test -e /data/file");
    daemon.delete(&second.url).json(204);
    eventually("it is removed", || !daemon.path("state/volumes/brief").exists());

    create(&daemon, claim("brief"));
    daemon.signal(rustix::process::Signal::KILL);
    let daemon = daemon.builder.clone().start();
    assert!(daemon.path("state/volumes/lasting").exists() && !daemon.path("state/volumes/brief").exists());
}
