//! The egress policy of a session or a sandbox, and what it has refused.

use std::sync::Arc;

use execd_actors::Session;
use execd_api::lifecycle::PolicyStatus;
use execd_api::network::{DenialList, NetworkPolicy, NetworkRule};
use execd_api::paths;
use execd_network::Change;
use hyper::StatusCode;
use warp::Filter;

use super::{ENDED, IO_FAILED, NO_SESSION};
use crate::App;
use crate::http::request::{Body, Query, query};
use crate::http::{Answer, ApiError, Group, Operation, Params, Route, json_reply, param, params};
use crate::routes::{body, with};

pub fn routes(app: &Arc<App>) -> Group {
    let id = || param("session_id");
    let changing = |read: fn(Body) -> Result<Change, ApiError>| {
        params().and(query()).and(body(app).map(read)).and(with(app)).then(change).boxed()
    };
    let routes = vec![
        Route::get(paths::NETWORK, params().and(with(app)).map(get), |doc| {
            doc.id("getNetwork").summary("Get the egress policy").json::<NetworkPolicy>(200, "The policy")
        }),
        Route::put(paths::NETWORK, changing(|body| body.json().map(Change::Replace)), |doc| {
            describe_change(doc)
                .id("replaceNetwork")
                .summary("Replace the egress policy")
                .body::<NetworkPolicy>()
                .status(409, "The session has ended, or uses a new one of `host_ports` itself")
        }),
        Route::patch(paths::NETWORK, changing(|body| body.json().map(Change::Amend)), |doc| {
            describe_change(doc)
                .id("amendNetwork")
                .summary("Put rules first, each in place of those with its target")
                .body::<Vec<NetworkRule>>()
        }),
        Route::delete(paths::NETWORK, changing(|body| body.json().map(Change::Remove)), |doc| {
            describe_change(doc)
                .id("removeNetworkRules")
                .summary("Remove the rules with these targets")
                .body::<Vec<String>>()
        }),
        Route::get(paths::NETWORK_DENIED, id().and(with(app)).map(denied), |doc| {
            doc.id("listDenials")
                .summary("List the queries and connections that were refused")
                .json::<DenialList>(200, "The last 256 that differ")
        }),
        Route::get(paths::SANDBOX_POLICY, params().and(with(app)).map(get), |doc| {
            doc.id("getSandboxPolicy")
                .summary("Get a sandbox's egress policy")
                .json::<PolicyStatus>(200, "The policy")
        }),
        Route::put(paths::SANDBOX_POLICY, changing(|body| body.json().map(Change::Replace)), |doc| {
            describe_sandbox_change(doc)
                .id("replaceSandboxPolicy")
                .summary("Replace it")
                .body::<NetworkPolicy>()
        }),
        Route::patch(paths::SANDBOX_POLICY, changing(|body| body.json().map(Change::Amend)), |doc| {
            describe_sandbox_change(doc)
                .id("amendSandboxPolicy")
                .summary("Add rules to it")
                .body::<Vec<NetworkRule>>()
        }),
        Route::delete(paths::SANDBOX_POLICY, changing(|body| body.json().map(Change::Remove)), |doc| {
            describe_sandbox_change(doc)
                .id("removeSandboxRules")
                .summary("Remove rules from it")
                .body::<Vec<String>>()
        }),
    ];
    Group::new("networks", routes).describe(|doc| {
        doc.status(400, "The request is malformed, or the session has no `network`")
            .status(404, NO_SESSION)
            .status(409, ENDED)
            .status(503, "This host has no isolation")
    })
}

fn describe_change(doc: Operation) -> Operation {
    doc.query::<bool>("dropEstablished", "Cuts the connections that the new policy does not allow")
        .json::<NetworkPolicy>(200, "The new policy")
        .status(500, IO_FAILED)
}

fn describe_sandbox_change(doc: Operation) -> Operation {
    describe_change(doc).json::<PolicyStatus>(200, "The new policy")
}

fn find(params: &Params, app: &App) -> Result<Session, ApiError> {
    match params.get("sandbox_id") {
        Some(id) => Ok(app.sandboxes.find(id).ok_or_else(|| ApiError::no_sandbox(id))?.created_session()?),
        None => Ok(app.sessions.get(params.get("session_id").unwrap_or_default())?),
    }
}

/// The lifecycle API wraps the policy in an object.
fn policy_reply(params: &Params, policy: NetworkPolicy) -> Answer {
    Ok(match params.get("sandbox_id") {
        Some(_) => json_reply(StatusCode::OK, &PolicyStatus { policy }),
        None => json_reply(StatusCode::OK, &policy),
    })
}

fn get(params: Params, app: Arc<App>) -> Answer {
    policy_reply(&params, find(&params, &app)?.network_policy()?)
}

async fn change(params: Params, query: Query, change: Result<Change, ApiError>, app: Arc<App>) -> Answer {
    let session = find(&params, &app)?;
    let drop_established = query.parse("dropEstablished", "true or false")?.unwrap_or(false);
    policy_reply(&params, session.change_network(change?, drop_established).await?)
}

fn denied(id: String, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &DenialList { denied: app.sessions.get(&id)?.network_denials()? }))
}
