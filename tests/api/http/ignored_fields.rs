//! A reply names the fields and query parameters that were ignored.

use serde_json::{Value, json};

use crate::support::{Daemon, HostDaemon, Reply, Route};

#[track_caller]
fn ignored(reply: &Reply, status: u16) -> Option<&str> {
    assert_eq!(reply.status, status, "{}", reply.text());
    reply.headers.get("Execd-Ignored-Fields").map(|value| value.to_str().unwrap())
}

#[test]
fn a_field_is_named_at_any_depth_with_the_one_that_was_meant() {
    let daemon = HostDaemon::start();
    let workspace = daemon.workspace("");
    let mount = json!({ "path": workspace, "persist": { "retain_secs": 5 } });
    let created = daemon.try_create(json!({
        "isolation": { "overlays": [mount], "shareNet": false },
        "labels": { "any key": "will do" },
        "omitted": null,
        "zzz": { "inner": 1 },
    }));
    let expected = "isolation.overlays[0].persist.retain_secs (did you mean retain_seconds?), \
                    isolation.shareNet (did you mean share_net?), zzz";
    assert_eq!(ignored(&created, 201), Some(expected));
    let session = daemon.attach(created.json(201));

    let timeout = "timeout (did you mean timeout_seconds?)";
    assert_eq!(ignored(&session.post("/run", json!({ "code": "true", "timeout": 5 })), 200), Some(timeout));
    let once = json!({ "code": "true", "timeout": 5, "session": { "workspace": { "path": workspace } } });
    assert_eq!(ignored(&daemon.post("/v1/isolated/run", once), 200), Some(timeout));
    assert_eq!(
        ignored(&session.post("/run", json!({ "cod": "true" })), 400),
        Some("cod (did you mean code?)")
    );
    assert_eq!(ignored(&session.post("/checkpoints", json!({ "name": "x" })), 201), Some("name"));
    let command = daemon.runner(Route::Command).post(json!({ "command": "true", "env": { "A": "1" } }));
    assert_eq!(ignored(&command, 200), Some("env (did you mean envs?)"));
    let made = session.post("/directories", json!({ "new dir": { "mod": 700 } }));
    assert_eq!(ignored(&made, 200), Some("new%20dir.mod (did you mean mode?)"));

    let form = "--b\r\nContent-Disposition: form-data; name=\"metadata\"\r\n\r\n{\"path\": \"f\", \"ownr\": \"root\"}\r\n\
                --b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\ntext\r\n";
    let headers = [("Content-Type", "multipart/form-data; boundary=b")];
    let url = format!("{}/files/upload", session.url);
    let uploaded = daemon.request("POST", &url, &headers, format!("{form}{form}--b--\r\n").as_bytes());
    assert_eq!(ignored(&uploaded, 200), Some("ownr (did you mean owner?)"));

    // A field that is refused is not ignored, and a known one is never named.
    assert_eq!(ignored(&session.post("/fork", json!({ "cuont": 2 })), 400), None);
    assert_eq!(
        ignored(&session.post("/run?sse=standard", json!({ "code": "true", "envs": { "a": "" } })), 200),
        None
    );
    assert_eq!(
        ignored(&daemon.request("POST", &format!("{}/refresh", session.url), &[], b"no JSON"), 200),
        None
    );
}

#[test]
fn a_query_parameter_is_named_on_any_route() {
    let daemon = Daemon::start();
    assert_eq!(ignored(&daemon.get("/ping?a=1&b&a=2"), 200), Some("?a, ?b"));
    assert_eq!(
        ignored(&daemon.get("/v1/isolated/sessions?labels=a&all=true"), 200),
        Some("?labels (did you mean label?)")
    );
    assert_eq!(ignored(&daemon.get("/command?running=true&limit="), 200), None);
    let both = daemon.post("/command?see=standard", json!({ "command": "true", "cmd": "" }));
    assert!(ignored(&both, 200).is_some_and(|names| names.starts_with("?see") && names.contains(", cmd")));
}

#[test]
fn the_header_is_bounded_and_names_stay_text() {
    let daemon = Daemon::start();
    let send = |fields: Value| ignored(&daemon.post("/pty", fields), 201).unwrap().to_owned();
    assert_eq!(
        send(json!({ "a\r\nX-Other: 1, é%\0": 1, "": 1 })),
        "\"\", a%0D%0AX-Other%3A%201%2C%20%C3%A9%25%00"
    );
    let long = send(json!({ format!("{}end", "€".repeat(100_000)): 1 }));
    assert_eq!(long, format!("...{}end", "%E2%82%AC".repeat(10)));
    let many = send(Value::from_iter((0..5000).map(|index| (format!("{}{index}", "x".repeat(200)), 1))));
    assert!(many.len() < 3 << 10 && many.split(", ").count() == 17 && many.ends_with(", ..."), "{many}");
}
