//! `/command` and `/session`: commands on the host, with no isolation.

mod log_reply;
mod outcome;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_actors::{Command, CommandRequest, FollowError, Follower, Invocation};
use execd_conf::Span;
use execd_shell::OutputEvent;
use futures_util::stream;
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::json;
use warp::reply::Response;
use warp::{Filter, Reply, delete, get, path, post};

pub use self::log_reply::{log_reply, with_log_failure};
use super::{first_of, route, with};
use crate::App;
use crate::http::events::{Encoding, EventId, Frames, OutputEncoder, Source, continue_output, event_stream};
use crate::http::request::{Body, Query, body, query};
use crate::http::{Answer, ApiError, Routes, done, json_reply};

const CURSOR_HEADER: &str = "EXECD-COMMANDS-TAIL-CURSOR";
const DEFAULT_LIST_LIMIT: usize = 1000;

pub fn routes(app: &Arc<App>) -> Routes {
    let headers = warp::header::headers_cloned();
    first_of([
        route(path!("command").and(post()).and(query()).and(body(app)).and(with(app)).then(start)),
        route(path!("command").and(delete()).and(query()).and(with(app)).then(interrupt)),
        route(path!("command").and(get()).and(query()).and(with(app)).map(list)),
        route(path!("command" / "status" / String).and(get()).and(with(app)).map(status)),
        route(path!("command" / String / "logs").and(get()).and(query()).and(with(app)).map(logs)),
        route(
            path!("command" / String / "events")
                .and(get())
                .and(query())
                .and(headers)
                .and(with(app))
                .map(resume),
        ),
        route(path!("session").and(post()).and(body(app)).and(with(app)).then(session::create)),
        route(
            path!("session" / String / "run")
                .and(post())
                .and(query())
                .and(body(app))
                .and(with(app))
                .then(session::run),
        ),
        route(path!("session" / String).and(delete()).and(with(app)).then(session::delete)),
    ])
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object with `command` or `argv`")]
struct Fields {
    command: Option<String>,
    argv: Option<Vec<String>>,
    cwd: Option<String>,
    envs: Option<BTreeMap<String, String>>,
    uid: Option<u32>,
    gid: Option<u32>,
    timeout: Option<u64>,
    background: Option<bool>,
    encoding: Option<Encoding>,
}

fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count).min(Span::LONGEST)
}

fn runtime_error(message: String) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR", message)
}

impl Source for Follower {
    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync {
        self.next()
    }
}

async fn start(query: Query, body: Body, app: Arc<App>) -> Answer {
    launch(body.json()?, &query, &app).await
}

/// Answers as `POST /command` does for a body with only these two fields.
pub async fn run(command: String, background: bool, query: &Query, app: &App) -> Answer {
    launch(Fields { command: Some(command), background: Some(background), ..Fields::default() }, query, app)
        .await
}

async fn launch(fields: Fields, query: &Query, app: &App) -> Answer {
    let mut frames = Frames::for_query(query)?;
    let invocation = match (fields.command, fields.argv) {
        (Some(code), None) => Invocation::Shell(code),
        (None, Some(words)) => Invocation::Argv(words),
        _ => return Err(ApiError::invalid("give exactly one of command and argv")),
    };
    if fields.gid.is_some() && fields.uid.is_none() {
        return Err(ApiError::invalid("uid is required when gid is given"));
    }
    let request = CommandRequest {
        invocation,
        cwd: fields.cwd.filter(|cwd| !cwd.is_empty()),
        envs: fields.envs.unwrap_or_default(),
        user: fields.uid.map(|uid| (uid, fields.gid)),
        timeout: milliseconds(fields.timeout.unwrap_or(0)),
        background: fields.background == Some(true),
    };
    let (command, follower) = app.commands.run(request).await?;
    open(&mut frames, &command);
    if command.background && command.start_failure.is_none() {
        outcome::completion(&mut frames, command.started_at, SystemTime::now(), None);
        return Ok(event_stream(stream::iter([frames.take()])));
    }
    let encoder =
        OutputEncoder::new(frames, fields.encoding.unwrap_or_default(), app.settings.get().line_endings);
    Ok(follow(command, follower, encoder))
}

fn open(frames: &mut Frames, command: &Command) {
    frames.event_id = Some(EventId::At([0; 2]));
    frames.event("init", json!({ "text": command.id.simple().to_string() }));
}

fn follow(command: Arc<Command>, follower: Follower, encoder: OutputEncoder) -> Response {
    continue_output(follower, encoder.cutting_at_returns(), move |frames, ended| {
        frames.event_id = Some(EventId::End);
        match &command.start_failure {
            Some(message) => outcome::start_failure(frames, message),
            None => outcome::last_event(frames, command.started_at, &ended, Some(0)),
        }
    })
}

/// The status is the contract's, and differs by route.
fn find(id: &str, app: &App, status: StatusCode) -> Result<Arc<Command>, ApiError> {
    let unknown = || ApiError::new(status, "INVALID_REQUEST_BODY", format!("command {id} not found"));
    app.commands.command(id).ok_or_else(unknown)
}

fn resume(id: String, query: Query, headers: HeaderMap, app: Arc<App>) -> Answer {
    let (command, mut frames) = (find(&id, &app, StatusCode::NOT_FOUND)?, Frames::for_query(&query)?);
    let encoding = query.get("encoding").map(|name| serde_json::from_value(name.into())).transpose();
    let encoding =
        encoding.map_err(|error| ApiError::invalid(format!("encoding: {error}")))?.unwrap_or_default();
    // The header wins: an SSE client that reconnects sends it with the URL that it began with.
    let from_header = headers.get("last-event-id").map(|value| String::from_utf8_lossy(value.as_bytes()));
    let after = from_header.as_deref().filter(|text| !text.is_empty()).or(query.get("after"));
    let foreign =
        || ApiError::invalid(format!("{:?} is no event id of this command", after.unwrap_or_default()));
    frames.event_id = after.map(str::parse).transpose().map_err(|()| foreign())?;
    let cursor = match frames.event_id {
        Some(EventId::At(cursor)) => cursor,
        // 204 tells an SSE client to stop reconnecting.
        Some(EventId::End) if command.outcome().is_some() => {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        Some(EventId::End) => return Err(foreign()),
        None => {
            open(&mut frames, &command);
            [0; 2]
        }
    };
    let follower = command.follow(cursor).map_err(|error| match error {
        FollowError::Ahead => foreign(),
        FollowError::Gone => {
            ApiError::new(StatusCode::GONE, "OUTPUT_EXPIRED", "the output after that event is no longer kept")
        }
    })?;
    Ok(follow(command, follower, OutputEncoder::new(frames, encoding, app.settings.get().line_endings)))
}

/// Interrupts the command, or deletes the shell session, that `?id=` names.
pub async fn interrupt(query: Query, app: Arc<App>) -> Answer {
    let id = query.required("id")?;
    if let Some(interrupted) = app.interpreter.interrupt(id).await {
        return interrupted.map_err(Into::into).and_then(|()| done());
    }
    match (app.commands.command(id), app.commands.session(id)) {
        (Some(command), _) if command.outcome().is_none() => command.interrupt().await,
        (Some(_), _) => return Err(runtime_error(format!("command {id} is not running"))),
        (None, Some(session)) => session.delete().await,
        (None, None) => return Err(runtime_error(format!("there is no command, session or context {id}"))),
    }
    done()
}

fn status(id: String, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &outcome::status(&*find(&id, &app, StatusCode::NOT_FOUND)?)))
}

fn list(query: Query, app: Arc<App>) -> Answer {
    let running: Option<bool> = query.parse("running", "true or false")?;
    let limit = query.parse("limit", "a count of 0 or more")?.unwrap_or(DEFAULT_LIST_LIMIT);
    let commands = app.commands.list();
    let statuses = commands.iter().map(|command| outcome::status(command));
    let chosen: Vec<_> =
        statuses.filter(|status| running.is_none_or(|wanted| status.running == wanted)).take(limit).collect();
    Ok(json_reply(StatusCode::OK, &BTreeMap::from([("commands", chosen)])))
}

fn logs(id: String, query: Query, app: Arc<App>) -> Answer {
    let cursor = query.parse("cursor", "a byte offset of 0 or more")?.unwrap_or(0);
    let log = find(&id, &app, StatusCode::BAD_REQUEST)?.log();
    let log = log.ok_or_else(|| ApiError::invalid(format!("command {id} is not a background command")))?;
    Ok(log_reply(&log, cursor, CURSOR_HEADER))
}
