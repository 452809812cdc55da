//! Refresh, reset, checkpoints, rollback and fork.

use std::sync::Arc;

use execd_actors::Checkpoint;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::state::describe;
use crate::App;
use crate::http::request::Body;
use crate::http::{Answer, ApiError, done, json_reply, rfc3339};

pub async fn refresh(id: String, app: Arc<App>) -> Answer {
    app.sessions.get(&id)?.refresh().await?;
    done()
}

pub async fn reset(id: String, app: Arc<App>) -> Answer {
    app.sessions.reset(app.sessions.get(&id)?).await?;
    done()
}

fn describe_checkpoint(checkpoint: &Arc<Checkpoint>) -> Value {
    json!({ "checkpoint_id": checkpoint.id, "created_at": rfc3339(checkpoint.created_at) })
}

pub async fn checkpoint(id: String, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    app.sessions.check_branching(&session)?;
    Ok(json_reply(StatusCode::CREATED, &describe_checkpoint(&session.checkpoint().await?)))
}

pub async fn list(id: String, app: Arc<App>) -> Answer {
    let checkpoints: Vec<_> =
        app.sessions.get(&id)?.checkpoints().await?.iter().map(describe_checkpoint).collect();
    Ok(json_reply(StatusCode::OK, &json!({ "checkpoints": checkpoints })))
}

pub async fn delete(id: String, checkpoint_id: String, app: Arc<App>) -> Answer {
    app.sessions.get(&id)?.delete_checkpoint(checkpoint_id).await?;
    done()
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `checkpoint_id`")]
struct RollbackFields {
    checkpoint_id: String,
}

pub async fn rollback(id: String, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    session.check_overlay()?;
    session.roll_back(body.json::<RollbackFields>()?.checkpoint_id).await?;
    done()
}

/// A misspelt `checkpoint_id` would fork the wrong state, so no field is ignored.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object of `checkpoint_id` and `count`")]
struct ForkFields {
    checkpoint_id: Option<String>,
    count: Option<usize>,
}

pub async fn fork(id: String, body: Body, app: Arc<App>) -> Answer {
    let (parent, fields): (_, ForkFields) = (app.sessions.get(&id)?, body.json()?);
    if fields.count == Some(0) {
        return Err(ApiError::invalid("count must be at least 1"));
    }
    let forks = app.sessions.fork(parent, fields.checkpoint_id, fields.count.unwrap_or(1)).await?;
    let sessions: Vec<_> = forks.iter().map(describe).collect();
    Ok(json_reply(StatusCode::CREATED, &json!({ "sessions": sessions })))
}
