//! `/v1/sandboxes`: OpenSandbox's lifecycle API. This file has its rows of the route table.

mod endpoint;
mod manage;

use std::num::NonZeroUsize;
use std::sync::Arc;

use execd_actors::ManagedSandbox;
use execd_api::daemon::Endpoint;
use execd_api::lifecycle::{self as api, Page};
use execd_api::paths;
use hyper::StatusCode;
use warp::Filter;
use warp::header::headers_cloned;

use super::{body, with};
use crate::App;
use crate::http::request::query;
use crate::http::{ApiError, Group, Route, param};

const UNKNOWN: &str = "There is no such sandbox";

pub fn routes(app: &Arc<App>) -> [Group; 2] {
    [
        Group::new("sandboxes", collection_routes(app)),
        Group::new("sandboxes", sandbox_routes(app)).describe(|doc| doc.status(404, UNKNOWN)),
    ]
}

fn find(app: &App, id: &str) -> Result<Arc<ManagedSandbox>, ApiError> {
    app.sandboxes.find(id).ok_or_else(|| ApiError::no_sandbox(id))
}

fn collection_routes(app: &Arc<App>) -> Vec<Route> {
    vec![
        Route::post(paths::SANDBOXES, body(app).and(with(app)).then(manage::create), |doc| {
            doc.id("createSandbox")
                .summary("Create a sandbox from an image or a snapshot")
                .body::<api::SandboxRequest>()
                .json::<api::Sandbox>(
                    202,
                    "It is running, or `Pending` if its start took longer than `create_wait`",
                )
                .status(
                    400,
                    "A field is malformed or unsupported, or `preStart` or the entrypoint did not start",
                )
                .status(403, "The image is not allowed, or the registry or the daemon refuses the caller")
                .status(404, "There is no such image or snapshot")
                .status(409, "A port or a path is in use")
                .status(429, "There are `max_sessions` sessions, or another limit is reached")
                .status(500, "It did not start, or I/O failed")
                .status(502, "The registry failed")
                .status(503, "This host lacks what the sandbox needs, such as a way to enforce its limits")
        }),
        Route::get(paths::SANDBOXES, query().and(with(app)).map(manage::list), |doc| {
            doc.id("listSandboxes")
                .summary("List the sandboxes")
                .query::<Vec<String>>("state", "If repeated, any may match")
                .query::<String>("metadata", "A query string of keys and values, all of which must match")
                .query::<NonZeroUsize>("page", "")
                .query::<NonZeroUsize>("pageSize", "20 by default, and at most 1000")
                .json::<Page<api::Sandbox>>(200, "Oldest first")
                .status(400, "A parameter is malformed")
        }),
        Route::post(paths::SDK_EVENTS, body(app).map(|_| StatusCode::NO_CONTENT), |doc| {
            doc.id("reportSdkEvent").summary("Accept an SDK's timing report").status(204, "It is not kept")
        }),
    ]
}

fn sandbox_routes(app: &Arc<App>) -> Vec<Route> {
    const WRONG_STATE: &str = "The sandbox is in another state";
    let id = || param("sandbox_id");
    let id_and_body = || id().and(body(app)).and(with(app)).boxed();
    let set_paused =
        |paused| id_and_body().then(move |id, body, app| manage::set_paused(paused, id, body, app));
    let endpoint =
        id().and(param("port")).and(query()).and(headers_cloned()).and(with(app)).map(endpoint::get);
    vec![
        Route::get(paths::SANDBOX, id().and(with(app)).map(manage::get), |doc| {
            doc.id("getSandbox").summary("Describe a sandbox").json::<api::Sandbox>(200, "The sandbox")
        }),
        Route::delete(paths::SANDBOX, id().and(with(app)).then(manage::delete), |doc| {
            doc.id("deleteSandbox").summary("End a sandbox and remove its files").status(204, "It is gone")
        }),
        Route::get(paths::ENDPOINT, endpoint, |doc| {
            doc.id("getEndpoint")
                .summary("Get the address and the token of a sandbox's port")
                .description("The sandbox `local` is the daemon's own host.")
                .query::<String>("use_server_proxy", "Has no effect: the daemon always serves the endpoint")
                .query::<String>("expires", "Refused")
                .json::<Endpoint>(200, "Port 44772 is the top-level API, and port 18080 the egress policy")
                .status(400, "There is no Host header, or the port is 0")
                .status(404, "There is no such sandbox, or the port is no port")
                .status(501, "A signed endpoint was asked for")
        }),
        Route::patch(paths::SANDBOX_METADATA, id_and_body().then(manage::patch_metadata), |doc| {
            doc.id("patchSandboxMetadata")
                .summary("Set or remove keys of a sandbox's metadata")
                .optional_body::<api::MetadataPatch>()
                .json::<api::Sandbox>(200, "The sandbox")
                .status(500, "I/O failed")
        }),
        Route::post(paths::RENEW, id_and_body().map(manage::renew), |doc| {
            doc.id("renewSandbox")
                .summary("Set the time at which a sandbox is deleted")
                .body::<api::Expiration>()
                .json::<api::Expiration>(200, "The new time")
        }),
        Route::post(paths::PAUSE, set_paused(true), |doc| {
            doc.id("pauseSandbox")
                .summary("Freeze a sandbox's processes")
                .status(202, "It is paused, and its endpoints answer 409")
                .status(409, WRONG_STATE)
                .status(500, "A process does not pause")
        }),
        Route::post(paths::RESUME, set_paused(false), |doc| {
            doc.id("resumeSandbox")
                .summary("Let a paused sandbox go on")
                .status(202, "It is running")
                .status(409, WRONG_STATE)
        }),
    ]
}
