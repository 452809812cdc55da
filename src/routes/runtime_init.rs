//! The routes for a control plane: whether workloads may run, and runtime init.

use std::sync::Arc;

use execd_actors::Error;
use execd_api::daemon::{InitReply, InitRequest, InitStatus, Ready};
use execd_api::{ErrorCode, paths};
use execd_conf::Verifier;
use hyper::StatusCode;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use warp::Filter;
use warp::reply::Response;

use super::{body, with};
use crate::App;
use crate::http::request::Body;
use crate::http::{Answer, ApiError, Credential, Group, Route, json_reply};
use crate::runtime_init::revocation::Revoked;
use crate::runtime_init::{Binding, Init, Readiness};
use crate::workload::InitCall;

const MAX_BODY_BYTES: usize = 1 << 20;

pub fn routes(app: &Arc<App>) -> Group {
    let ready = Route::get(paths::READY, warp::any().map(ready), |doc| {
        doc.id("ready")
            .summary("Check that workloads may run")
            .description("It needs no token.")
            .json::<Ready>(200, "They may")
            .json::<Ready>(503, "`preStart` or a runtime init has yet to succeed")
            .never_over_limit()
    });
    let admitted_under = warp::any().map(Binding::current_verifier);
    let init = Route::post(paths::INIT, admitted_under.and(body(app)).and(with(app)).then(init), |doc| {
        doc.id("init")
            .summary("Bind the daemon to a sandbox's id, token and variables")
            .description(
                "It needs no token under `runtime_init`, unless `init_auth` is set. Calls take turns.",
            )
            .body::<InitRequest>()
            .json::<InitReply>(200, "The daemon is bound and ready")
            .status(403, "Neither `runtime_init` nor a token is set, or the caller may be a session")
            .status(413, "The body exceeds 1 MiB")
            .status(500, "`preStart` or the entrypoint failed. The previous binding is in force again")
            .status(503, "The daemon is shutting down")
    });
    Group::new("daemon", vec![ready, init])
}

fn ready() -> Response {
    let initialized = Readiness::current() == Readiness::Ready;
    let (sandbox_id, generation) =
        Binding::current().map(|binding| (binding.sandbox_id.clone(), binding.generation)).unzip();
    let status = if initialized { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    json_reply(status, &Ready { initialized, sandbox_id, generation })
}

async fn init(admitted_under: Option<Verifier>, body: Body, app: Arc<App>) -> Answer {
    let settings = app.settings.get();
    // Anyone could otherwise set a token, and so lock the daemon's users out.
    if !settings.runtime_init && Credential::in_force(&settings).is_none() {
        let message = "runtime init needs EXECD_RUNTIME_INIT, or a daemon that has an access token";
        return Err(ApiError::of(ErrorCode::Forbidden, message));
    }
    let request: InitRequest = body.at_most(MAX_BODY_BYTES).json()?;
    let init = spawn_blocking(|| Init::check(request)).await.map_err(Error::from)?.map_err(Error::Invalid)?;
    let sandbox_id = init.binding.sandbox_id.clone();
    let generation = init.binding.generation;
    let (reply, outcome) = oneshot::channel();
    // If this fails, `reply` is dropped.
    let _ = app.init_calls.send(InitCall { init, admitted_under, reply }).await;
    let warning = match outcome.await {
        Ok(Err(error)) if error.is::<Revoked>() => return Err(Revoked.into()),
        Ok(outcome) => outcome.map_err(|error| ApiError::runtime(format!("{error:#}")))?,
        Err(_) => return Err(ApiError::of(ErrorCode::ServiceUnavailable, "the daemon is shutting down")),
    };
    Ok(json_reply(
        StatusCode::OK,
        &InitReply { status: InitStatus::Initialized, sandbox_id, generation, warning },
    ))
}
