//! `/pty`: terminals, and the WebSocket through which each is used.

mod connection;
mod frames;

use std::collections::BTreeMap;
use std::sync::Arc;

use execd_actors::terminal::{Mode, Refusal, Role, Terminal, TerminalRequest};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;
use warp::{Filter, delete, get, path, post};

use super::{first_of, route, with};
use crate::App;
use crate::http::request::{Body, Query, body, query};
use crate::http::websocket::{Handshake, handshake};
use crate::http::{Answer, ApiError, Routes, done, json_reply};

pub fn routes(app: &Arc<App>) -> Routes {
    let group = first_of([
        route(path::end().and(post()).and(body(app)).and(with(app)).then(create)),
        route(path!(String).and(get()).and(with(app)).map(status)),
        route(path!(String).and(delete()).and(with(app)).then(remove)),
        route(path!(String / "ws").and(get()).and(query()).and(handshake()).and(with(app)).then(connect)),
    ]);
    path("pty").and(group).boxed()
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Fields {
    cwd: Option<String>,
    command: Option<String>,
    envs: Option<BTreeMap<String, String>>,
    isolated_session_id: Option<String>,
}

async fn create(body: Body, app: Arc<App>) -> Answer {
    let fields: Fields = body.json()?;
    // Even an empty id is looked up: a client's slip must not put its shell on the host.
    let session = fields.isolated_session_id.map(|id| app.sessions.get(&id)).transpose()?;
    let request = TerminalRequest {
        cwd: fields.cwd.filter(|cwd| !cwd.is_empty()),
        command: fields.command.filter(|command| !command.is_empty()),
        envs: fields.envs.unwrap_or_default(),
    };
    let terminal = app.terminals.create(request, session).await?;
    Ok(json_reply(StatusCode::CREATED, &json!({ "session_id": terminal.id })))
}

fn find(app: &App, id: &str) -> Result<Terminal, ApiError> {
    let missing =
        || ApiError::new(StatusCode::NOT_FOUND, "CONTEXT_NOT_FOUND", format!("there is no terminal {id}"));
    app.terminals.get(id).ok_or_else(missing)
}

fn status(id: String, app: Arc<App>) -> Answer {
    let terminal = find(&app, &id)?;
    let mut status = json!({
        "session_id": terminal.id,
        "running": terminal.is_running(),
        "output_offset": terminal.output_offset(),
    });
    if let Some(session) = terminal.session_id {
        status["isolated_session_id"] = json!(session);
    }
    Ok(json_reply(StatusCode::OK, &status))
}

async fn remove(id: String, app: Arc<App>) -> Answer {
    find(&app, &id)?.delete().await;
    done()
}

fn role(query: &Query) -> Result<Role, ApiError> {
    let flag = |key, default| match query.get(key) {
        None => Ok(default),
        Some("1" | "true") => Ok(true),
        Some("0" | "false") => Ok(false),
        Some(other) => Err(ApiError::invalid(format!("{key} must be 0 or 1, not {other:?}"))),
    };
    match query.get("mode") {
        Some("viewer") => Ok(Role::Viewer),
        None | Some("holder") => Ok(Role::Holder {
            takeover: flag("takeover", false)?,
            mode: if flag("pty", true)? { Mode::Pty } else { Mode::Pipe },
        }),
        Some(other) => {
            Err(ApiError::invalid(format!("mode must be \"holder\" or \"viewer\", not {other:?}")))
        }
    }
}

/// The status applies before the upgrade. After it, the code goes in an error frame.
fn classify(refusal: &Refusal) -> (StatusCode, &'static str) {
    match refusal {
        Refusal::Deleted => (StatusCode::NOT_FOUND, "CONTEXT_NOT_FOUND"),
        Refusal::Held => (StatusCode::CONFLICT, "ALREADY_CONNECTED"),
        Refusal::NotRunning => (StatusCode::CONFLICT, "VIEWER_REQUIRES_RUNNING_SESSION"),
        Refusal::Crowded(_) => (StatusCode::TOO_MANY_REQUESTS, "LIMIT_EXCEEDED"),
        Refusal::StartFailed(_) => (StatusCode::INTERNAL_SERVER_ERROR, "START_FAILED"),
    }
}

async fn connect(id: String, query: Query, handshake: Handshake, app: Arc<App>) -> Answer {
    let (terminal, role) = (find(&app, &id)?, role(&query)?);
    let since = query.get("since").and_then(|since| since.parse().ok()).unwrap_or(0);
    // Only a check: nothing starts, and no one is evicted, unless the handshake succeeds.
    terminal.check(role).await.map_err(|refusal| {
        let (status, code) = classify(&refusal);
        ApiError::new(status, code, refusal.to_string())
    })?;
    let replay_room = execd_budget::STREAMS.reserve(terminal.replay_bytes(since)).await?;
    let (client, patience) = (app.terminals.client(), app.settings.get().stall_timeout.0);
    handshake.accept(app.settings.get().max_body_bytes.ceiling(), async move |socket| {
        connection::serve(socket, terminal, role, since, replay_room, patience).await;
        drop(client);
    })
}
