//! What a create refuses, and the hooks, the entrypoint and a slow start.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::json;

use super::{create, start, try_create};
use crate::support::Daemon;

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let daemon = start(Daemon::builder());
    let periodic =
        |schedule| json!({ "periodic": [{ "name": "n", "schedule": schedule, "command": ["true"] }] });
    for (body, cause) in [
        (json!({ "image": null }), "exactly one"),
        (json!({ "image": { "uri": "busybox" }, "snapshotId": "x" }), "exactly one"),
        (json!({ "templateId": "t" }), "templateId"),
        (json!({ "credentialProxy": { "enabled": true } }), "credentialProxy"),
        (json!({ "extensions": { "poolRef": "p" } }), "poolRef"),
        (json!({ "resourceLimit": {} }), "resourceLimit"),
        (json!({ "resourceLimits": { "gpu": "1" } }), "resourceLimits.gpu"),
        (json!({ "resourceLimits": { "memory": "2GB" } }), "resourceLimits.memory"),
        (json!({ "platform": { "os": "windows", "arch": "amd64" } }), "platform"),
        (json!({ "timeout": 0 }), "timeout"),
        (json!({ "entrypoint": [] }), "entrypoint"),
        (json!({ "entrypoint": ["/missing"] }), "/missing"),
        (json!({ "env": { "A=B": "c" } }), "env"),
        (json!({ "env": { "EXECD_LINE_ENDINGS": "crlf" } }), "EXECD_LINE_ENDINGS"),
        (json!({ "networkPolicy": { "egress": [{ "action": "allow", "target": "a b" }] } }), "a b"),
        (json!({ "lifecycle": { "idlePolicy": {} } }), "idlePolicy"),
        (json!({ "lifecycle": periodic("61 * * * *") }), "schedule"),
        (
            json!({ "lifecycle": { "preStart": { "command": ["sh", "-c", "echo why >&2; exit 3"] } } }),
            "status 3: why",
        ),
        (
            json!({ "lifecycle": { "preStart": { "command": ["sleep", "600"], "timeoutSeconds": 1 } } }),
            "timed out",
        ),
    ] {
        try_create(&daemon, body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    assert_eq!(daemon.get("/v1/sandboxes").json(200)["items"], json!([]));
    assert_eq!(daemon.get("/v1/isolated/sessions?all=true").json(200)["sessions"], json!([]));

    let sandbox = create(&daemon, json!({}));
    for (suffix, feature) in [
        ("/endpoints/80?expires=2000000000", "signed"),
        ("/diagnostics/logs", "diagnostics"),
        ("/proxy/18080/credential-vault", "vault"),
        ("/proxy/44772/v1/isolated/capabilities", "/v1/isolated"),
    ] {
        daemon.get(&format!("{}{suffix}", sandbox.url)).assert_error(501, "NOT_SUPPORTED", feature);
    }
    daemon.get("/v1/templates").assert_error(501, "NOT_SUPPORTED", "templates");
}

#[test]
fn limits_are_enforced_or_refused_unless_the_settings_allow_a_warning() {
    let limits = json!({ "resourceLimits": { "cpu": "1", "memory": "64Mi", "disk": "1Ti" } });
    let daemon = start(Daemon::builder());
    let sandbox = create(&daemon, limits.clone());
    assert!(sandbox.status()["message"].as_str().unwrap().contains("upper_max_bytes"));
    let ran = sandbox
        .stream("/command", json!({ "argv": ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"] }));
    assert_eq!(ran.last()["error"]["traceback"][0], "signal: killed");
    let small = create(&daemon, json!({ "resourceLimits": { "disk": "1Mi" } }));
    small.background("head -c 4000000 /dev/zero >/file");
    assert!(small.wait_for("Failed")["message"].as_str().unwrap().contains("cap of 1048576 bytes"));

    let daemon = start(Daemon::builder().unprivileged(true));
    try_create(&daemon, limits.clone()).assert_error(503, "NOT_SUPPORTED", "unenforced_limits: warn");
    let daemon = start(Daemon::builder().unprivileged(true).args(["--unenforced-limits=warn"]));
    let status = create(&daemon, limits).status();
    assert_eq!(status["state"], "Running");
    assert!(
        status["message"].as_str().unwrap().contains("resourceLimits.memory cannot be enforced"),
        "{status}"
    );
}

#[test]
fn the_entrypoints_exit_ends_the_sandbox_and_keeps_its_files() {
    let daemon = start(Daemon::builder());
    for (code, state, message) in [(0, "Terminated", "status 0"), (3, "Failed", "status 3: last words")] {
        let script = format!("touch /made; echo last words >&2; exit {code}");
        let sandbox = create(&daemon, json!({ "entrypoint": ["sh", "-c", script] }));
        assert!(sandbox.wait_for(state)["message"].as_str().unwrap().ends_with(message));
        sandbox.get("/ping").assert_error(409, "SESSION_ENDED", message);
        let changes = daemon.get(&format!("{}/changes", sandbox.session));
        assert!(changes.status == 200 && changes.text().contains("made"), "{}", changes.text());
        daemon.delete(&sandbox.url).json(204);
        assert_eq!(daemon.get(&sandbox.session).status, 404);
    }
}

#[test]
fn hooks_run_inside_before_the_entrypoint_and_on_their_schedule() {
    let daemon = start(Daemon::builder());
    let append =
        |word| json!(["sh", "-c", format!("echo {word} >>/order; [ {word} != entrypoint ] || sleep 600")]);
    let periodic = json!([
        { "name": "fails", "schedule": "@every 1s", "command": ["false"] },
        { "name": "works", "schedule": "@every 1s", "command": append("periodic") },
    ]);
    let lifecycle = json!({ "preStart": { "command": append("$A") }, "periodic": periodic });
    let body = json!({ "entrypoint": append("entrypoint"), "env": { "A": "first" }, "lifecycle": lifecycle });
    let sandbox = create(&daemon, body);
    sandbox.eventually("test $(grep -c periodic /order) -ge 2 && grep entrypoint /order");
    assert_eq!(sandbox.ok("head -1 /order"), "first\n");
}

#[test]
fn a_slow_start_is_pending_until_it_ends() {
    let daemon = start(Daemon::builder().args(["--create-wait=10ms"]).env("EXECD_ALLOWED_WRITABLE", "{dir}"));
    let directory = daemon.workspace("");
    let volume = json!({ "name": "in", "mountPath": "/in", "host": { "path": directory } });
    let hook = json!({ "command": ["sh", "-c", "until [ -e /in/go ]; do sleep 0.01; done"] });
    let sandbox = create(&daemon, json!({ "volumes": [volume], "lifecycle": { "preStart": hook } }));
    daemon.get(&format!("{}/endpoints/44772", sandbox.url)).json(200);
    sandbox.get("/ping").assert_error(409, "SESSION_BUSY", "Pending");
    std::fs::write(directory.join("go"), "").unwrap();
    sandbox.wait_for("Running");
    sandbox.ok("rm /in/go");
    daemon.post(&format!("{}/reset", sandbox.session), json!({})).json(200);
    sandbox.manage("POST", "/pause", json!({})).assert_error(409, "SESSION_BUSY", "Pending");
    std::fs::write(directory.join("go"), "").unwrap();
    sandbox.wait_for("Running");

    let registry = TcpListener::bind("127.0.0.1:0").unwrap();
    let image = json!({ "image": { "uri": format!("{}/slow:1", registry.local_addr().unwrap()) } });
    let (failing, deleted) = (create(&daemon, image.clone()), create(&daemon, image));
    assert_eq!(failing.status()["state"], "Pending");
    daemon.delete(&deleted.url).json(204);
    std::thread::spawn(move || {
        for mut connection in registry.incoming().flatten() {
            let _ = connection.read(&mut [0; 8192]);
            let _ = connection
                .write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
    });
    assert!(failing.wait_for("Failed")["message"].as_str().unwrap().contains("slow"));
    failing.get("/ping").assert_error(403, "FORBIDDEN", "slow");
    daemon.delete(&failing.url).json(204);
}
