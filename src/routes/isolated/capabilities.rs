//! What this daemon can do on this host, and why not the rest.

use std::sync::Arc;

use execd_conf::{Defaults, Profile, RequestForm};
use hyper::StatusCode;
use serde_json::{Value, json};
use warp::reply::Response;

use crate::App;
use crate::http::json_reply;

pub fn get(app: Arc<App>) -> Response {
    let (found, settings) = (app.sessions.capabilities(), &app.settings.get());
    let (isolator, version) = found.isolator.clone().unzip();
    let can_commit = found.persist.is_ok() && settings.allow_commit;
    let strategies: &[&str] =
        if can_commit { &["overwrite", "skip-existing", "fail-on-conflict"] } else { &[] };
    let mut reply = json!({
        "available": found.available().is_ok(),
        "isolator": isolator,
        "version": version,
        "message": Some(found.shortcomings().join("; ")).filter(|message| !message.is_empty()),
        "profiles": [Profile::Strict, Profile::Balanced],
        "setpriv_available": found.setpriv.is_ok(),
        "userns_available": found.userns.is_ok(),
        "setpriv_net_available": found.setpriv_net.is_ok(),
        "userns_net_available": found.userns_net.is_ok(),
        "identity_switch_available": found.identity_switch.is_ok(),
        "overlay_available": found.overlay.is_ok(),
        "share_net_overridable": found.setpriv_net.is_ok() || found.userns_net.is_ok(),
        "diff_supported": found.persist.is_ok(),
        "commit_supported": can_commit,
        "commit_strategies": strategies,
        "changes_supported": found.overlay.is_ok(),
        "patch_supported": found.persist.is_ok(),
        "reset_supported": found.overlay.is_ok(),
        "checkpoint_supported": found.persist.is_ok(),
        "fork_supported": found.persist.is_ok(),
        "watch_supported": found.overlay.is_ok(),
        "one_shot_supported": found.available().is_ok(),
        "max_checkpoints": settings.max_checkpoints,
        "allowed_workspaces": settings.allowed_workspaces.as_deref().unwrap_or(&["/".into()]),
        "allowed_extra_writable_prefixes": *settings.allowed_writable,
        "seccomp_profile_sha256": found.seccomp_profile_sha256.as_deref().unwrap_or_default(),
        "persist": {
            "available": found.persist.is_ok(),
            "message": found.persist.as_ref().err(),
            "max_size_bytes_default": Defaults::new(RequestForm::Nested, Profile::Strict, settings).layer_max_bytes,
            "max_size_bytes_limit": settings.upper_max_bytes.0,
            "retain_seconds_default": settings.retain.0.as_secs(),
        },
        "limits": {
            "memory_bytes": found.memory_limit.is_ok(),
            "cpus": found.cpu_limit.is_ok(),
            "pids": found.pids_limit.is_ok(),
        },
        "session_guard": match (settings.access_token.expose(), app.sessions.peers().support()) {
            (Some(_), _) | (_, Ok(())) => json!({ "state": "active" }),
            (None, Err(cause)) => json!({ "state": "unsupported", "message": format!("{cause}; set an access token") }),
        },
        "hardening": app.hardening.report(),
    });

    remove_nulls(&mut reply);
    json_reply(StatusCode::OK, &reply)
}

/// The generated SDK models take a missing field, but not a null one.
fn remove_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(remove_nulls);
    }
}
