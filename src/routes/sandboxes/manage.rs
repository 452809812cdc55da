//! Creating, listing, changing and deleting sandboxes.

use std::sync::Arc;

use execd_api::lifecycle::{Expiration, PageRequest, SandboxState};
use hyper::StatusCode;
use warp::Reply;

use super::find;
use crate::App;
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, json_reply};

pub async fn create(body: Body, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::ACCEPTED, &app.sandboxes.create(body.json()?).await?.describe()))
}

pub fn get(id: String, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &find(&app, &id)?.describe()))
}

pub fn list(query: Query, app: Arc<App>) -> Answer {
    const COUNT: &str = "a count of 1 or more";
    let page = PageRequest::new(query.parse("page", COUNT)?, query.parse("pageSize", COUNT)?);
    let states = query.all("state").filter(|name| !name.is_empty()).map(state_named);
    let states = states.collect::<Result<Vec<_>, _>>()?;
    // It is a query within the query.
    let pairs = query.all("metadata").flat_map(|text| form_urlencoded::parse(text.as_bytes()).into_owned());
    let metadata = Vec::from_iter(pairs);
    let mut sandboxes = app.sandboxes.list();
    sandboxes.retain(|sandbox| {
        (states.is_empty() || states.contains(&Some(sandbox.status().state)))
            && sandbox.has_metadata(&metadata)
    });
    Ok(json_reply(
        StatusCode::OK,
        &page.map_err(ApiError::invalid)?.of(sandboxes, |sandbox| sandbox.describe()),
    ))
}

/// `None` for a state that OpenSandbox has, and that no sandbox is ever in here.
fn state_named(name: &str) -> Result<Option<SandboxState>, ApiError> {
    let known = SandboxState::ALL.into_iter().find(|state| format!("{state:?}").eq_ignore_ascii_case(name));
    if known.is_none() && !SandboxState::TRANSIENT.iter().any(|state| state.eq_ignore_ascii_case(name)) {
        return Err(ApiError::invalid(format!("state must be one of {:?}, not {name:?}", SandboxState::ALL)));
    }
    Ok(known)
}

pub async fn delete(id: String, app: Arc<App>) -> Answer {
    find(&app, &id)?.delete().await;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn patch_metadata(id: String, body: Body, app: Arc<App>) -> Answer {
    let sandbox = find(&app, &id)?;
    sandbox.clone().patch_metadata(body.json()?).await?;
    Ok(json_reply(StatusCode::OK, &sandbox.describe()))
}

pub fn renew(id: String, body: Body, app: Arc<App>) -> Answer {
    let sandbox = find(&app, &id)?;
    let expiration: Expiration = body.json()?;
    sandbox.renew(expiration.expires_at.0)?;
    Ok(json_reply(StatusCode::OK, &expiration))
}

pub async fn set_paused(paused: bool, id: String, body: Body, app: Arc<App>) -> Answer {
    body.ignore();
    find(&app, &id)?.set_paused(paused).await?;
    Ok(StatusCode::ACCEPTED.into_response())
}
