//! Create, run and delete in one request.

use serde_json::{Value, json};

use crate::support::{Daemon, eventually, tree};

const ROUTE: &str = "/v1/isolated/run";

fn sessions(daemon: &Daemon) -> Value {
    daemon.get("/v1/isolated/sessions").json(200)["sessions"].clone()
}

#[test]
fn the_session_is_gone_when_the_run_ends_or_its_client_leaves() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("echo 1 >a");
    let session = json!({ "workspace": { "path": workspace } });
    let body = json!({ "session": session, "code": "cat a -; echo $A; rm a; exit 3", "envs": { "A": "3" }, "stdin": "2\n", "timeout_seconds": 60 });
    let run = daemon.stream(ROUTE, body).finish();
    assert_eq!((run.stdout().as_str(), run.exit_code()), ("1\n2\n3\n", 3));
    assert_eq!(sessions(&daemon), json!([]));
    assert_eq!(tree(&workspace), "a\n");

    daemon.stream(ROUTE, json!({ "session": session, "code": "echo started; sleep 300" })).next_line();
    eventually("the session is deleted", || sessions(&daemon) == json!([]));
}

#[test]
fn a_retained_layer_can_be_committed_afterwards() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("");
    let body = json!({ "session": { "workspace": { "path": workspace, "persist": {} } }, "code": "touch a" });
    daemon.attach(daemon.stream(ROUTE, body).finish().0.remove(0)).commit();
    assert_eq!(tree(&workspace), "a\n");
}

#[test]
fn a_bad_request_leaves_no_session() {
    let daemon = Daemon::start();
    let session = json!({ "workspace": { "path": daemon.workspace("") } });
    for (body, cause) in [
        (json!({ "code": "true" }), "session"),
        (json!({ "session": session }), "code"),
        (json!({ "session": {}, "code": "true" }), "workspace"),
        (json!({ "session": session, "code": "true", "background": true }), "background"),
        (json!({ "session": session, "code": "true", "cwd": "missing" }), "cwd"),
    ] {
        daemon.post(ROUTE, body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    eventually("no session is left", || sessions(&daemon) == json!([]));
}
