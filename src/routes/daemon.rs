//! The routes about the daemon itself: whether it answers, what it serves, and where it is.

use std::sync::Arc;

use execd_actors::Error;
use execd_api::daemon::Endpoint;
use execd_api::{ErrorCode, TOKEN_HEADER, paths};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{HeaderMap, StatusCode};
use serde_json::{Map, Value};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use warp::header::headers_cloned;
use warp::reply::with_header;
use warp::{Filter, Reply};

use super::with;
use crate::App;
use crate::http::{self, Answer, ApiError, Group, Route, json_reply, param};

/// The port by which the SDKs ask for the daemon, wherever it really listens.
const DAEMON_PORT: u16 = 44772;

pub fn routes(app: &Arc<App>) -> Group {
    let routes = vec![
        Route::get(paths::PING, warp::any().map(warp::reply), |doc| {
            doc.id("ping").summary("Check that the daemon answers").status(200, "It does").never_over_limit()
        }),
        Route::get(paths::OPENAPI, with(app).then(describe_api), |doc| {
            doc.id("describeApi")
                .summary("Get this description")
                .json::<Map<String, Value>>(200, "An OpenAPI document")
        }),
        Route::get(
            paths::ENDPOINT,
            param("sandbox_id").and(param("port")).and(headers_cloned()).and(with(app)).map(endpoint),
            |doc| {
                doc.id("getEndpoint")
                    .summary("Point an SDK at this daemon, with no control plane")
                    .json::<Endpoint>(
                        200,
                        "The daemon's address for port 44772, and its proxy's for any other",
                    )
                    .status(400, "There is no Host header")
                    .status(404, "The sandbox is not `local`, or the port is no port")
            },
        ),
    ];
    Group::new("daemon", routes)
}

/// The document is made for each request, so that an idle daemon does not hold it.
async fn describe_api(app: Arc<App>) -> Answer {
    // Making it takes far more memory than its text does, so requests take turns.
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    let make = move || {
        let _turn = turn;
        http::document(&super::groups(&app)).to_string()
    };
    let text = spawn_blocking(make).await.map_err(Error::from)?;
    Ok(with_header(text, CONTENT_TYPE, "application/json").into_response())
}

/// The one control-plane route that `Sandbox.connect("local")` needs.
fn endpoint(sandbox: String, port: String, headers: HeaderMap, app: Arc<App>) -> Answer {
    let port: u16 = port.parse().expect("the table matches only a valid port");
    if sandbox != "local" {
        let message = "with no control plane, the only sandbox is \"local\"";
        return Err(ApiError::of(ErrorCode::SandboxNotFound, message));
    }
    // The address that reached us, which is the one that works from where the client is.
    let host = headers
        .get(HOST)
        .and_then(|host| host.to_str().ok())
        .ok_or_else(|| ApiError::invalid("the Host header is missing"))?;
    let endpoint = if port == DAEMON_PORT { host.into() } else { format!("{host}/proxy/{port}") };
    // The caller has just shown that it knows the token.
    let token = app.settings.get().access_token.expose().map(|token| (TOKEN_HEADER.into(), token.into()));
    Ok(json_reply(StatusCode::OK, &Endpoint { endpoint, headers: token.into_iter().collect() }))
}
