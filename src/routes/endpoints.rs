//! The one control-plane route that `Sandbox.connect("local")` needs.

use std::sync::Arc;

use hyper::header::HOST;
use hyper::{HeaderMap, StatusCode};
use serde_json::json;
use warp::Filter;

use super::{route, with};
use crate::App;
use crate::http::{Answer, ApiError, Routes, TOKEN_HEADER, json_reply};

/// The port by which the SDKs ask for the daemon, wherever it really listens.
const DAEMON_PORT: u16 = 44772;

pub fn routes(app: &Arc<App>) -> Routes {
    let path = warp::path!("v1" / "sandboxes" / String / "endpoints" / u16);
    route(path.and(warp::get()).and(warp::header::headers_cloned()).and(with(app)).map(endpoint))
}

fn endpoint(sandbox: String, port: u16, headers: HeaderMap, app: Arc<App>) -> Answer {
    if sandbox != "local" {
        let message = "with no control plane, the only sandbox is \"local\"";
        return Err(ApiError::new(StatusCode::NOT_FOUND, "SANDBOX_NOT_FOUND", message));
    }
    // The address that reached us, which is the one that works from where the client is.
    let host = headers
        .get(HOST)
        .and_then(|host| host.to_str().ok())
        .ok_or_else(|| ApiError::invalid("the Host header is missing"))?;
    let endpoint = if port == DAEMON_PORT { host.into() } else { format!("{host}/proxy/{port}") };
    // The caller has just shown that it knows the token.
    let headers =
        app.settings.get().access_token.expose().map_or(json!({}), |token| json!({ TOKEN_HEADER: token }));
    Ok(json_reply(StatusCode::OK, &json!({ "endpoint": endpoint, "headers": headers })))
}
