//! Refresh, reset, checkpoints, rollback and fork.

use std::sync::Arc;

use execd_actors::{Checkpoint, spec};
use execd_api::{Time, isolated as api};
use hyper::StatusCode;

use super::state::{describe, sorted_json_reply};
use crate::App;
use crate::http::request::Body;
use crate::http::{Answer, ApiError, done, json_reply};

pub async fn refresh(id: String, body: Body, app: Arc<App>) -> Answer {
    body.ignore();
    app.sessions.get(&id)?.refresh().await?;
    done()
}

pub async fn reset(id: String, body: Body, app: Arc<App>) -> Answer {
    body.ignore();
    app.sessions.reset(app.sessions.get(&id)?).await?;
    done()
}

fn describe_checkpoint(checkpoint: &Arc<Checkpoint>) -> api::Checkpoint {
    api::Checkpoint { checkpoint_id: checkpoint.id, created_at: Time(checkpoint.created_at) }
}

pub async fn checkpoint(id: String, body: Body, app: Arc<App>) -> Answer {
    body.ignore();
    let session = app.sessions.get(&id)?;
    app.sessions.check_branching(&session)?;
    Ok(json_reply(StatusCode::CREATED, &describe_checkpoint(&session.checkpoint().await?)))
}

pub async fn list(id: String, app: Arc<App>) -> Answer {
    let checkpoints = app.sessions.get(&id)?.checkpoints().await?.iter().map(describe_checkpoint).collect();
    Ok(json_reply(StatusCode::OK, &api::CheckpointList { checkpoints }))
}

pub async fn delete(id: String, checkpoint_id: String, app: Arc<App>) -> Answer {
    app.sessions.get(&id)?.delete_checkpoint(checkpoint_id).await?;
    done()
}

pub async fn rollback(id: String, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    session.check_overlay()?;
    session.roll_back(body.json::<api::RollbackRequest>()?.checkpoint_id).await?;
    done()
}

pub async fn fork(id: String, body: Body, app: Arc<App>) -> Answer {
    let parent = app.sessions.get(&id)?;
    let request: api::ForkRequest = body.json()?;
    if request.count == Some(0) {
        return Err(ApiError::invalid("count must be at least 1"));
    }
    let spec = spec::for_fork(&parent.present_spec(), &request, &app.settings.get())?;
    let forks =
        app.sessions.fork(parent.clone(), spec, request.checkpoint_id, request.count.unwrap_or(1)).await?;
    app.sandboxes.adopt_forks(parent.id(), &forks);
    let sessions = forks.iter().map(describe).collect();
    Ok(sorted_json_reply(StatusCode::CREATED, &api::Forks { sessions }))
}
