//! A session's egress policy, and what it has refused.

use std::sync::Arc;

use execd_api::network::{DenialList, NetworkPolicy, NetworkRule};
use execd_api::paths;
use execd_network::Change;
use hyper::StatusCode;
use warp::Filter;

use super::{ENDED, IO_FAILED, NO_SESSION};
use crate::App;
use crate::http::request::{Body, Query, query};
use crate::http::{Answer, ApiError, Group, Operation, Route, json_reply, param};
use crate::routes::{body, with};

pub fn routes(app: &Arc<App>) -> Group {
    let id = || param("session_id");
    let changing = |read: fn(Body) -> Result<Change, ApiError>| {
        id().and(query()).and(body(app).map(read)).and(with(app)).then(change)
    };
    let routes = vec![
        Route::get(paths::NETWORK, id().and(with(app)).map(get), |doc| {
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

fn get(id: String, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &app.sessions.get(&id)?.network_policy()?))
}

async fn change(id: String, query: Query, change: Result<Change, ApiError>, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let drop_established = query.parse("dropEstablished", "true or false")?.unwrap_or(false);
    Ok(json_reply(StatusCode::OK, &session.change_network(change?, drop_established).await?))
}

fn denied(id: String, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &DenialList { denied: app.sessions.get(&id)?.network_denials()? }))
}
