//! `/command` and `/session`: commands on the host, with no isolation, or in a sandbox.

mod shell;

use std::sync::Arc;
use std::time::Duration;

use execd_actors::{self as actors, Command, FollowError, Invocation, OutputReader};
use execd_api::command::{CURSOR_HEADER, CommandList, CommandRequest, CommandStatus};
use execd_api::{Encoding, ErrorCode, Event, Timestamped, paths};
use execd_conf::Span;
use execd_shell::OutputEvent;
use futures_util::stream;
use hyper::{HeaderMap, StatusCode};
use serde_json::json;
use warp::header::headers_cloned;
use warp::reply::Response;
use warp::{Filter, Reply};

pub use self::shell::routes as shell_routes;
use super::{Scoped, body, outcome, scoped};
use crate::App;
use crate::http::events::{EventId, Frames, OutputEncoder, OutputSource, event_stream, output_stream};
use crate::http::request::{Body, Query, query};
use crate::http::{Answer, ApiError, Group, Route, done, json_reply, log_reply, param};

const DEFAULT_LIST_LIMIT: usize = 1000;

pub fn routes(app: &Arc<App>) -> Group {
    const UNKNOWN: &str = "There is no such command";
    let id = || param("command_id");
    let routes = vec![
        Route::post(paths::COMMAND, query().and(body(app)).and(scoped(app)).then(start), |doc| {
            doc.id("runCommand")
                .summary("Run a command")
                .line_endings()
                .description("Hanging up stops nothing, and the stream can be resumed.")
                .sse()
                .body::<CommandRequest>()
                .events::<Timestamped<Event>>(200, "The command, or for a background one only its start")
                .status(429, "There are `max_commands` running commands")
                .status(500, "I/O failed")
        }),
        Route::get(paths::COMMAND, query().and(scoped(app)).map(list), |doc| {
            let limit = json!({ "type": "integer", "minimum": 0, "default": DEFAULT_LIST_LIMIT });
            doc.id("listCommands")
                .summary("List the commands")
                .query::<bool>("running", "")
                .query_with("limit", "", limit)
                .json::<CommandList>(200, "Newest first")
                .status(400, "A parameter is malformed")
        }),
        Route::delete(paths::COMMAND, query().and(scoped(app)).then(interrupt), |doc| {
            doc.id("interruptCommand")
                .summary("Interrupt a command, or delete a shell session")
                .required_query("id", "The `text` of the `init` event")
                .status(200, "Its processes are gone")
                .status(400, "There is no `id`")
                .status(500, "The id is unknown, or the command has finished")
        }),
        Route::get(paths::COMMAND_STATUS, id().and(scoped(app)).map(status), |doc| {
            doc.id("getCommand")
                .summary("Get a command's status")
                .json::<CommandStatus>(200, "The status")
                .status(404, UNKNOWN)
        }),
        Route::get(paths::COMMAND_LOGS, id().and(query()).and(scoped(app)).map(logs), |doc| {
            doc.id("getCommandLogs")
                .summary("Read a background command's output")
                .cursor()
                .log(CURSOR_HEADER, "The output from `cursor` on. At most the last 16 MiB are kept")
                .status(400, "The cursor is malformed, or there is no such background command")
                .status(500, "I/O failed")
        }),
        Route::get(
            paths::COMMAND_EVENTS,
            id().and(query()).and(headers_cloned()).and(scoped(app)).map(resume),
            |doc| {
                doc.id("followCommand")
                    .summary("Follow a command's stream, or resume it")
                    .query::<String>("after", "The last `event_id` received")
                    .header("Last-Event-ID", "The same. It wins")
                    .query::<Encoding>("encoding", "")
                    .line_endings()
                    .sse()
                    .events::<Timestamped<Event>>(200, "The rest, with no loss and no repeat")
                    .status(204, "That was the last event")
                    .status(400, "A parameter is malformed, or the event is not this command's")
                    .status(404, UNKNOWN)
                    .status(410, "The output after that event is no longer kept")
            },
        ),
    ];
    Group::new("commands", routes).also_in_sandboxes()
}

fn timeout(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds).min(Span::LONGEST)
}

impl OutputSource for OutputReader {
    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync {
        self.next()
    }
}

async fn start(query: Query, body: Body, app: Scoped) -> Answer {
    run_request(body.json()?, &query, &app).await
}

/// Answers as `POST /command` does for a body with only these two fields.
pub async fn run(command: String, background: bool, query: &Query, app: &Scoped) -> Answer {
    run_request(
        CommandRequest { command: Some(command), background: Some(background), ..CommandRequest::default() },
        query,
        app,
    )
    .await
}

async fn run_request(fields: CommandRequest, query: &Query, app: &Scoped) -> Answer {
    let mut encoder = app.encoder(Frames::for_query(query)?, fields.encoding)?;
    let invocation = match (fields.command, fields.argv) {
        (Some(code), None) => Invocation::Shell(code),
        (None, Some(words)) => Invocation::Argv(words),
        _ => return Err(ApiError::invalid("give exactly one of command and argv")),
    };
    if fields.gid.is_some() && fields.uid.is_none() {
        return Err(ApiError::invalid("uid is required when gid is given"));
    }
    let request = actors::CommandRequest {
        invocation,
        cwd: fields.cwd.filter(|cwd| !cwd.is_empty()),
        envs: fields.envs.unwrap_or_default(),
        user: fields.uid.map(|uid| (uid, fields.gid)),
        timeout: timeout(fields.timeout.unwrap_or(0)),
        background: fields.background == Some(true),
    };
    let (command, follower) = app.commands.run(&app.scope, request).await?;
    let frames = &mut encoder.frames;
    let init = init_event(frames, &command);
    if command.background && command.start_failure.is_none() {
        frames.write(&init);
        frames.write(&outcome::background_event(&command));
        return Ok(event_stream(stream::iter([frames.take()])));
    }
    Ok(follow(Some(init), command, follower, encoder))
}

/// Also makes `frames` count its event ids from the start of the output.
fn init_event(frames: &mut Frames, command: &Command) -> Event {
    frames.event_id = Some(EventId::At([0; 2]));
    Event::init(command.id.simple())
}

fn follow(
    init: Option<Event>,
    command: Arc<Command>,
    follower: OutputReader,
    encoder: OutputEncoder,
) -> Response {
    output_stream(init, follower, encoder, move |ended| outcome::command_event(&command, &ended))
}

/// In OpenSandbox the status for an unknown id differs by route, so the caller gives the `error`.
fn find(id: &str, app: &Scoped, error: fn(String) -> ApiError) -> Result<Arc<Command>, ApiError> {
    app.commands.command(&app.scope, id).ok_or_else(|| error(format!("command {id} not found")))
}

fn resume(id: String, query: Query, headers: HeaderMap, app: Scoped) -> Answer {
    let command = find(&id, &app, ApiError::unknown_command)?;
    let mut frames = Frames::for_query(&query)?;
    let encoding = query.get("encoding").map(|name| serde_json::from_value(name.into())).transpose();
    let encoding = encoding.map_err(|error| ApiError::invalid(format!("encoding: {error}")))?;
    // The header wins: an SSE client that reconnects sends it with the URL that it began with.
    let from_header = headers.get("last-event-id").map(|value| String::from_utf8_lossy(value.as_bytes()));
    let after = from_header.as_deref().filter(|text| !text.is_empty()).or(query.get("after"));
    let foreign =
        || ApiError::invalid(format!("{:?} is no event id of this command", after.unwrap_or_default()));
    frames.event_id = after.map(str::parse).transpose().map_err(|()| foreign())?;
    let (init, cursor) = match frames.event_id {
        Some(EventId::At(cursor)) => (None, cursor),
        // 204 tells an SSE client to stop reconnecting.
        Some(EventId::End) if command.outcome().is_some() => {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        Some(EventId::End) => return Err(foreign()),
        None => (Some(init_event(&mut frames, &command)), [0; 2]),
    };
    let follower = command.follow(cursor).map_err(|error| match error {
        FollowError::Ahead => foreign(),
        FollowError::Gone => {
            ApiError::of(ErrorCode::OutputExpired, "the output after that event is no longer kept")
        }
    })?;
    Ok(follow(init, command, follower, app.encoder(frames, encoding)?))
}

/// Interrupts the command, or deletes the shell session, that `?id=` names.
pub async fn interrupt(query: Query, app: Scoped) -> Answer {
    let id = query.required("id")?;
    if let Some(interrupted) = app.interpreter().await?.interrupt(id).await {
        return interrupted.map_err(Into::into).and_then(|()| done());
    }
    match (app.commands.command(&app.scope, id), app.commands.session(&app.scope, id)) {
        (Some(command), _) if command.outcome().is_none() => command.interrupt().await,
        (Some(_), _) => return Err(ApiError::runtime(format!("command {id} is not running"))),
        (None, Some(session)) => session.delete().await,
        (None, None) => {
            return Err(ApiError::runtime(format!("there is no command, session or context {id}")));
        }
    }
    done()
}

fn status(id: String, app: Scoped) -> Answer {
    let command = find(&id, &app, ApiError::unknown_command)?;
    Ok(json_reply(StatusCode::OK, &outcome::command_status(&command)))
}

fn list(query: Query, app: Scoped) -> Answer {
    let running: Option<bool> = query.parse("running", "true or false")?;
    let limit = query.parse("limit", "a count of 0 or more")?.unwrap_or(DEFAULT_LIST_LIMIT);
    let commands = app.commands.list(&app.scope);
    let statuses = commands.iter().map(|command| outcome::command_status(command));
    let chosen =
        statuses.filter(|status| running.is_none_or(|wanted| status.running == wanted)).take(limit).collect();
    Ok(json_reply(StatusCode::OK, &CommandList { commands: chosen }))
}

fn logs(id: String, query: Query, app: Scoped) -> Answer {
    let cursor = query.parse("cursor", "a byte offset of 0 or more")?.unwrap_or(0);
    let log = find(&id, &app, ApiError::invalid)?.log();
    let log = log.ok_or_else(|| ApiError::invalid(format!("command {id} is not a background command")))?;
    Ok(log_reply(&log, cursor, CURSOR_HEADER))
}
