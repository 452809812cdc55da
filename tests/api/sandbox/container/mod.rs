//! The container profile, on the host's root.

mod isolation;
mod stops;
pub mod subordinate_ids;
mod work;

use serde_json::{Value, json};

use crate::support::{Builder, Daemon, Session};

/// Runs the rest of its line as `nobody`, with no PAM involved.
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub fn allowing() -> Builder {
    Daemon::builder().args(["--allow-container-profile=true"])
}

/// A session with the container profile. Without `overlays`, it gets a new workspace.
#[track_caller]
fn container(daemon: &Daemon, mut body: Value) -> Session<'_> {
    body["profile"] = json!("container");
    if body.get("overlays").is_none() {
        body["workspace"] = json!({ "path": daemon.workspace("") });
    }
    daemon.create(body)
}

#[test]
fn the_hosts_root_needs_the_setting() {
    let profiles = |daemon: &Daemon| daemon.get("/v1/isolated/capabilities").json(200)["profiles"].clone();
    let daemon = Daemon::start();
    let body = json!({ "workspace": { "path": daemon.path("new") }, "profile": "container" });
    daemon.try_create(body).assert_error(503, "NOT_SUPPORTED", "allow_container_profile");
    assert!(!daemon.path("new").exists());
    let fork = daemon.session("").0.post("/fork", json!({ "profile": "container" }));
    fork.assert_error(400, "INVALID_REQUEST_BODY", "allow_container_profile");
    assert_eq!(profiles(&daemon), json!(["strict", "balanced"]));

    let daemon = allowing().start();
    assert_eq!(profiles(&daemon), json!(["strict", "balanced", "container"]));
    let session = container(&daemon, json!({}));
    assert_eq!(session.get("").json(200)["profile"], "container");
    let can_switch = |session: &Session| session.run(&format!("{AS_NOBODY} true")).exit_code() == 0;
    assert!(can_switch(&session) && can_switch(&session.fork(json!({}))[0]));
    assert!(!can_switch(&session.fork(json!({ "profile": "strict" }))[0]));
    assert!(!can_switch(&daemon.session("").0));
}
