//! `/session`: a shell on the host that keeps its state between runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_actors::{Error, ShellRun};
use execd_shell::Script;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::{milliseconds, outcome, runtime_error};
use crate::App;
use crate::http::events::{Encoding, Frames, OutputEncoder, stream_output};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct CreateFields {
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `command`")]
struct RunFields {
    command: String,
    cwd: Option<String>,
    envs: Option<BTreeMap<String, String>>,
    timeout: Option<u64>,
    encoding: Option<Encoding>,
}

pub async fn create(body: Body, app: Arc<App>) -> Answer {
    let CreateFields { cwd } = body.json()?;
    let session = app.commands.create_session(cwd.filter(|cwd| !cwd.is_empty())).await?;
    Ok(json_reply(StatusCode::OK, &json!({ "session_id": session.id() })))
}

pub async fn run(id: String, query: Query, body: Body, app: Arc<App>) -> Answer {
    let (fields, frames): (RunFields, _) = (body.json()?, Frames::for_query(&query)?);
    if fields.command.is_empty() {
        return Err(ApiError::invalid("command is empty"));
    }
    let unknown = || runtime_error(format!("session {id} not found"));
    let session = app.commands.session(&id).ok_or_else(unknown)?;
    let envs = fields.envs.unwrap_or_default();
    let run = ShellRun {
        script: Script { code: fields.command, envs, keeps_cwd: true, ..Script::default() },
        cwd: fields.cwd.filter(|cwd| !cwd.is_empty()),
        timeout: fields.timeout.filter(|timeout| *timeout > 0).map_or(DEFAULT_TIMEOUT, milliseconds),
    };
    let started_at = SystemTime::now();
    let output = match session.run(run).await {
        Err(Error::NotFound(_)) => return Err(unknown()),
        started => started?,
    };
    let encoder =
        OutputEncoder::new(frames, fields.encoding.unwrap_or_default(), app.settings.get().line_endings);
    Ok(stream_output(session.id().to_string(), output, encoder, move |frames, ended| {
        outcome::last_event(frames, started_at, &ended, None)
    }))
}

pub async fn delete(id: String, app: Arc<App>) -> Answer {
    let unknown =
        || ApiError::new(StatusCode::NOT_FOUND, "CONTEXT_NOT_FOUND", format!("session {id} not found"));
    app.commands.session(&id).ok_or_else(unknown)?.delete().await;
    done()
}
