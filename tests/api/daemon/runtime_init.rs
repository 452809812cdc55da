//! The gate, and binding a running daemon with `/internal/init`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::verifier::{assert_only_token, hash_of};
use crate::support::{Builder, Daemon, Reply, eventually};

fn gated() -> Builder {
    Daemon::builder().env("EXECD_RUNTIME_INIT", "1")
}

/// Adds an id and a generation unless `fields` has them.
fn init(daemon: &Daemon, fields: Value) -> Reply {
    let mut body = json!({ "sandboxId": "box", "generation": 1 });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    daemon.post("/internal/init", body)
}

fn hashed(token: &str) -> String {
    format!("sha256:{}", hash_of(token))
}

fn command(daemon: &Daemon, code: &str) -> String {
    daemon.stream("/command", json!({ "command": code })).finish().stdout()
}

fn read(daemon: &Daemon, name: &str) -> String {
    fs::read_to_string(daemon.path(name)).unwrap_or_default()
}

#[test]
fn nothing_runs_until_the_daemon_is_bound() {
    let hook = json!({ "preStart": { "command": ["sh", "-c", "echo hook $WORD >>order"] } });
    let mut daemon = gated()
        .env("EXECD_ACCESS_TOKEN", "template")
        .env("OPENSANDBOX_ID", "pool")
        .env("OPENSANDBOX_LIFECYCLE", &hook.to_string())
        .args([
            "--host=127.0.0.1",
            "--init",
            "--",
            "sh",
            "-c",
            "echo entrypoint $WORD >>order; exec sleep 300",
        ])
        .start();
    for token in [Some("template".into()), None] {
        daemon.token = token;
        for path in ["/command", "/proxy/1/", "/nothing"] {
            assert!(daemon.get(path).json(503)["error"].as_str().unwrap().contains("/internal/init"));
        }
    }
    daemon.get("/ping").json(200);
    assert_eq!(daemon.get("/ready").json(503), json!({ "initialized": false }));
    assert_eq!(read(&daemon, "order"), "");

    let body = json!({
        "sandboxId": " box ", "generation": 7, "accessTokenHash": hashed("sesame"), "accessTokenVerifier": "x",
        "envs": { "WORD": "bound" }, "entrypointPolicy": "restart",
    });
    assert_eq!(
        init(&daemon, body).json(200),
        json!({ "status": "initialized", "sandboxId": "box", "generation": 7 })
    );
    assert_eq!(
        daemon.get("/ready").json(200),
        json!({ "initialized": true, "sandboxId": "box", "generation": 7 })
    );
    eventually("both have run", || read(&daemon, "order") == "hook bound\nentrypoint bound\n");
    assert_only_token(&mut daemon, "sesame", &["template", &hashed("sesame")]);
    let code = "echo $WORD $OPENSANDBOX_ID $EXECD_RUNTIME_INIT";
    assert_eq!(command(&daemon, code), "bound box\n");
    assert_eq!(daemon.session("").0.ok(code), "bound box\n");
}

#[test]
fn another_init_ends_what_ran_under_the_last() {
    let entrypoint = "setsid sleep 3001 & exec sleep 3002";
    let as_pid_1 = gated().prelude("set -- unshare --pid --kill-child --mount-proc \"$@\"");
    for builder in [gated(), as_pid_1] {
        let mut daemon = builder.args(["--init", "--", "sh", "-c", entrypoint]).start();
        let first = json!({ "accessTokenHash": hashed("sesame"), "envs": { "A": "1" } });
        assert!(init(&daemon, first).json(200)["warning"][0].as_str().unwrap().contains("has not started"));
        daemon.token = Some("sesame".into());
        init(&daemon, json!({ "entrypointPolicy": "restart", "envs": { "A": "1" } })).json(200);
        eventually("the entrypoint runs", || daemon.descendants_named("sleep").len() == 2);
        let own = daemon.descendants_named("sleep");

        command(&daemon, "setsid sleep 3003 >/dev/null 2>&1 &");
        daemon.stream("/command", json!({ "command": "exec sleep 3004", "background": true })).finish();
        let terminal = daemon.post("/pty", json!({})).json(201)["session_id"].clone();
        let session = daemon.session("").0;
        session.background("sleep 3005");
        eventually("all run", || daemon.descendants_named("sleep").len() == 5);

        init(&daemon, json!({ "preserveRuntimeState": true, "envs": { "B": "2" } })).json(200);
        assert_eq!(command(&daemon, "echo $A$B"), "2\n");
        assert_eq!((session.ok("echo $A$B"), daemon.descendants_named("sleep").len()), ("1\n".into(), 5));

        init(&daemon, json!({ "envs": { "C": "3" } })).json(200);
        eventually("only the entrypoint's are left", || {
            let left = daemon.descendants_named("sleep");
            left.len() == 2 && left.iter().all(|pid| own.contains(pid))
        });
        assert_eq!(daemon.get("/command").json(200)["commands"], json!([]));
        assert_eq!(daemon.get(&format!("/pty/{}", terminal.as_str().unwrap())).status, 404);
        assert_eq!(session.get("").status, 404);
        assert_eq!(daemon.session("").0.ok("echo $A$B$C"), "3\n");

        init(&daemon, json!({ "entrypointPolicy": "restart" })).json(200);
        eventually("the entrypoint is a new one", || {
            let now = daemon.descendants_named("sleep");
            now.len() == 2 && now.iter().all(|pid| !own.contains(pid))
        });
        // No call but the first had a hash.
        daemon.token = None;
        assert_eq!(daemon.get("/command").status, 401);
    }
}

#[test]
fn a_failed_init_restores_the_binding_and_may_be_retried() {
    let own = json!({ "preStart": { "command": ["touch", "own"] } });
    let mut daemon = gated().env("OPENSANDBOX_LIFECYCLE", &own.to_string()).start();
    init(&daemon, json!({ "accessTokenHash": hashed("first"), "lifecycle": {} })).json(200);
    let failing = json!({
        "sandboxId": "other", "accessTokenHash": hashed("second"), "lifecycle": { "preStart": { "command": ["false"] } },
    });
    init(&daemon, failing).assert_error(500, "RUNTIME_ERROR", "preStart exited with status 1");
    assert_eq!(
        daemon.get("/ready").json(503),
        json!({ "initialized": false, "sandboxId": "box", "generation": 1 })
    );
    assert_eq!((daemon.get("/command").status, daemon.path("own").exists()), (503, false));
    init(&daemon, json!({})).json(200);
    assert!(daemon.path("own").exists());
    assert_only_token(&mut daemon, "first", &["second"]);
}

#[test]
fn a_bad_body_changes_nothing() {
    let daemon = gated().start();
    let many: serde_json::Map<_, _> = (0..65).map(|n| (n.to_string(), json!(""))).collect();
    for (fields, cause) in [
        (json!({ "sandboxId": " " }), "sandboxId"),
        (json!({ "sandboxId": "x".repeat(129) }), "sandboxId"),
        (json!({ "generation": 0 }), "generation"),
        (json!({ "accessTokenHash": "sesame" }), "accessTokenHash"),
        (json!({ "envs": { "jupyter_token": "x" } }), "is reserved"),
        (json!({ "envs": { "A=B": "x" } }), "not a valid variable name"),
        (json!({ "envs": { "x".repeat(257): "x" } }), "256 bytes"),
        (json!({ "entrypointPolicy": "never" }), "entrypointPolicy"),
        (
            json!({ "lifecycle": { "periodic": [{ "name": "a", "schedule": "often", "command": ["true"] }] } }),
            "schedule",
        ),
        (json!({ "telemetry": { "attributes": many } }), "at most 64"),
    ] {
        init(&daemon, fields).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    assert_eq!(init(&daemon, json!({ "padding": "x".repeat(1 << 20) })).status, 413);
    assert_eq!(daemon.get("/ready").json(503), json!({ "initialized": false }));
}

#[test]
fn only_the_gate_opens_the_route() {
    let takeover = json!({ "accessTokenHash": hashed("other"), "preserveRuntimeState": true });
    init(&Daemon::start(), takeover.clone()).assert_error(403, "FORBIDDEN", "EXECD_RUNTIME_INIT");

    for builder in [Daemon::builder(), gated().env("EXECD_INIT_AUTH", "true")] {
        let mut daemon = builder.env("EXECD_ACCESS_TOKEN", "sesame").start();
        let token = daemon.token.take();
        assert_eq!(init(&daemon, takeover.clone()).status, 401);
        daemon.token = token;
        init(&daemon, takeover.clone()).json(200);
        assert_only_token(&mut daemon, "other", &["sesame"]);
    }
}

#[test]
fn an_open_route_still_refuses_sessions_and_web_pages() {
    let mut daemon = gated().start();
    init(&daemon, json!({ "accessTokenHash": hashed("sesame") })).json(200);
    let local_page = daemon.request("POST", "/internal/init", &[("Origin", "http://localhost")], b"{}");
    local_page.assert_error(403, "FORBIDDEN", "another site");
    let body = r#"{"sandboxId": "other", "generation": 2}"#;
    let from_page =
        daemon.request("POST", "/internal/init", &[("Origin", "https://example.com")], body.as_bytes());
    from_page.assert_error(403, "FORBIDDEN", "another site");
    daemon.token = Some("sesame".into());
    let call = format!(
        "curl -s -o /dev/null -w '%{{http_code}}' http://{}/internal/init -d '{body}'",
        daemon.address
    );
    assert_eq!(daemon.session("").0.ok(&call), "403");
    assert_eq!(daemon.get("/ready").json(200)["sandboxId"], "box");
}

#[test]
fn a_request_that_holds_its_body_back_does_not_outlive_its_token() {
    let takeover = json!({ "sandboxId": "old", "generation": 9, "accessTokenHash": hashed("first") });
    for preserves in [false, true] {
        let mut daemon = gated().env("EXECD_INIT_AUTH", "true").start();
        init(&daemon, json!({ "accessTokenHash": hashed("first") })).json(200);
        let requests =
            [("/command", json!({ "command": "touch ran" })), ("/internal/init", takeover.clone())];
        let held = requests.map(|(path, body)| {
            let body = body.to_string();
            let mut stream = TcpStream::connect(&daemon.address).unwrap();
            let headers = "Host: localhost\r\nX-EXECD-ACCESS-TOKEN: first\r\nExpect: 100-continue";
            write!(stream, "POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n", body.len())
                .unwrap();
            stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
            (stream, body)
        });
        daemon.token = Some("first".into());
        init(&daemon, json!({ "accessTokenHash": hashed("second"), "preserveRuntimeState": preserves }))
            .json(200);
        for (mut stream, body) in held {
            let mut status = [0; 12];
            stream.write_all(body.as_bytes()).and_then(|()| stream.read_exact(&mut status)).unwrap();
            assert_eq!(String::from_utf8_lossy(&status), "HTTP/1.1 403");
        }
        assert!(!daemon.path("ran").exists());
        assert_only_token(&mut daemon, "second", &["first"]);
    }
}
