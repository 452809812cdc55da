//! `/pty`: terminals, and the WebSocket through which each is used.

mod connection;
mod frames;

use std::sync::Arc;

use execd_actors::terminal::{self, Mode, Role, Terminal};
use execd_api::command::Created;
use execd_api::terminal::{TerminalRequest, TerminalStatus};
use execd_api::{ErrorCode, paths};
use hyper::StatusCode;
use serde_json::json;
use warp::Filter;

use super::{Scoped, body, scoped};
use crate::App;
use crate::http::request::{Body, Query, query};
use crate::http::websocket::{Handshake, handshake};
use crate::http::{Answer, ApiError, Group, Route, done, json_reply, param};

const PROTOCOL: &str = "\
A binary frame starts with its kind: 0 is input, 1 output, 2 standard error, and 3 an offset of
8 bytes, big-endian, followed by recorded output.

A text frame is JSON with a `type`. The client sends `stdin` (`data`), `resize` (`cols`, `rows`),
`signal` (`signal`) and `ping`. The daemon sends `connected`, `pong`, `error` (`code`, `error`) and
`exit` (`exit_code`).
";

pub fn routes(app: &Arc<App>) -> Group {
    const UNKNOWN: &str = "There is no such terminal";
    let id = || param("terminal_id");
    let routes = vec![
        Route::post(paths::CREATE_TERMINAL, body(app).and(scoped(app)).then(create), |doc| {
            doc.id("createTerminal")
                .summary("Create a terminal, on the host or in an isolated session")
                .optional_body::<TerminalRequest>()
                .json::<Created>(201, "Nothing starts until a holder connects")
                .status(404, "There is no such isolated session")
                .status(409, "That session has ended")
                .status(429, "There are `max_terminals` terminals")
                .status(500, "I/O failed")
                .status(503, "A session is named, and this host has no isolation")
        }),
        Route::get(paths::TERMINAL, id().and(scoped(app)).map(status), |doc| {
            doc.id("getTerminal")
                .summary("Describe a terminal")
                .json::<TerminalStatus>(200, "The terminal")
                .status(404, UNKNOWN)
        }),
        Route::delete(paths::TERMINAL, id().and(scoped(app)).then(remove), |doc| {
            doc.id("deleteTerminal")
                .summary("Kill a terminal's shell and foreground job, and hang up on its other jobs")
                .status(200, "It is gone")
                .status(404, UNKNOWN)
        }),
        Route::get(
            paths::TERMINAL_SOCKET,
            id().and(query()).and(handshake()).and(scoped(app)).then(connect),
            |doc| {
                let flag = json!({ "enum": ["0", "1", "false", "true"] });
                doc.id("connectToTerminal")
                    .summary("Open a terminal's WebSocket")
                    .description(PROTOCOL)
                    .query::<u64>("since", "Replay from this byte")
                    .query_with("pty", "0 gives a new shell three pipes and no terminal", flag.clone())
                    .query_with("takeover", "1 replaces the holder", flag)
                    .query_with("mode", "A viewer only watches", json!({ "enum": ["holder", "viewer"] }))
                    .status(101, "The WebSocket is open")
                    .status(400, "The request is no WebSocket handshake, or a parameter is malformed")
                    .status(404, UNKNOWN)
                    .status(409, "There is a holder already, or no shell for a viewer to watch")
                    .status(429, "The terminal has 256 viewers")
            },
        ),
    ];
    Group::new("terminals", routes).also_in_sandboxes()
}

async fn create(body: Body, app: Scoped) -> Answer {
    let fields: TerminalRequest = body.json()?;
    let session = match (app.scope.session(), fields.isolated_session_id) {
        (Some(_), Some(_)) => {
            return Err(ApiError::invalid("isolated_session_id is not supported in a sandbox"));
        }
        (Some(own), None) => Some(own.clone()),
        // Even an empty id is looked up: a client's slip must not put its shell on the host.
        (None, id) => id.map(|id| app.sessions.get(&id)).transpose()?,
    };
    let request = terminal::TerminalRequest {
        cwd: fields.cwd.filter(|cwd| !cwd.is_empty()),
        command: fields.command.filter(|command| !command.is_empty()),
        envs: fields.envs.unwrap_or_default(),
    };
    let terminal = app.terminals.create(request, session).await?;
    Ok(json_reply(StatusCode::CREATED, &Created { session_id: terminal.id }))
}

fn find(app: &Scoped, id: &str) -> Result<Terminal, ApiError> {
    let missing = || ApiError::of(ErrorCode::ContextNotFound, format!("there is no terminal {id}"));
    let is_in_scope = |terminal: &Terminal| app.scope.id().is_none_or(|id| terminal.session_id == Some(id));
    app.terminals.get(id).filter(is_in_scope).ok_or_else(missing)
}

fn status(id: String, app: Scoped) -> Answer {
    let terminal = find(&app, &id)?;
    let status = TerminalStatus {
        isolated_session_id: terminal.session_id,
        running: terminal.is_running(),
        output_offset: terminal.output_offset(),
        session_id: terminal.id,
    };
    Ok(json_reply(StatusCode::OK, &status))
}

async fn remove(id: String, app: Scoped) -> Answer {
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

async fn connect(id: String, query: Query, handshake: Handshake, app: Scoped) -> Answer {
    let terminal = find(&app, &id)?;
    let role = role(&query)?;
    let since = query.get("since").and_then(|since| since.parse().ok()).unwrap_or(0);
    // Only a check: nothing starts, and no one is evicted, unless the handshake succeeds.
    terminal.check(role).await?;
    let replay_room = execd_budget::STREAMS.reserve(terminal.replay_bytes(since)).await?;
    let client = app.terminals.client();
    let stall_timeout = app.settings.get().stall_timeout.0;
    handshake.accept(app.settings.get().max_body_bytes.ceiling(), async move |socket| {
        connection::serve(socket, terminal, role, since, replay_room, stall_timeout).await;
        drop(client);
    })
}
