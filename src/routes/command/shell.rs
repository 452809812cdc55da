//! `/session`: a shell that keeps its state between runs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_actors::{Error, ShellRun};
use execd_api::command::{Created, ShellRequest, ShellRunRequest};
use execd_api::{ErrorCode, Event, Timestamped, paths};
use execd_shell::Script;
use hyper::StatusCode;
use warp::Filter;

use crate::App;
use crate::http::events::{Frames, output_stream};
use crate::http::request::{Body, Query, query};
use crate::http::{Answer, ApiError, Group, Route, done, json_reply, param};
use crate::routes::{Scoped, body, outcome, scoped};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub fn routes(app: &Arc<App>) -> Group {
    let id = || param("shell_id");
    let routes = vec![
        Route::post(paths::CREATE_SHELL, body(app).and(scoped(app)).then(create), |doc| {
            doc.id("createShell")
                .summary("Create a shell session")
                .optional_body::<ShellRequest>()
                .json::<Created>(200, "The session")
                .status(429, "There are `max_shell_sessions` sessions")
                .status(500, "The shell did not start")
        }),
        Route::post(paths::SHELL_RUN, id().and(query()).and(body(app)).and(scoped(app)).then(run), |doc| {
            doc.id("runInShell")
                .summary("Run code in a shell session")
                .line_endings()
                .sse()
                .body::<ShellRunRequest>()
                .events::<Timestamped<Event>>(200, "The run, with standard error merged into `stdout`")
                .status(429, "There are `max_runs_per_session` or `max_runs` runs in progress")
                .status(500, "There is no such session, or I/O failed")
        }),
        Route::delete(paths::SHELL, id().and(scoped(app)).then(delete), |doc| {
            doc.id("deleteShell")
                .summary("End a shell session and its jobs")
                .status(200, "It has ended")
                .status(404, "There is no such session")
        }),
    ];
    Group::new("commands", routes).also_in_sandboxes()
}

async fn create(body: Body, app: Scoped) -> Answer {
    let ShellRequest { cwd } = body.json()?;
    let session = app.commands.create_session(&app.scope, cwd.filter(|cwd| !cwd.is_empty())).await?;
    Ok(json_reply(StatusCode::OK, &Created { session_id: session.id() }))
}

async fn run(id: String, query: Query, body: Body, app: Scoped) -> Answer {
    let fields: ShellRunRequest = body.json()?;
    let encoder = app.encoder(Frames::for_query(&query)?, fields.encoding)?;
    if fields.command.is_empty() {
        return Err(ApiError::invalid("command is empty"));
    }
    let unknown = || ApiError::runtime(format!("session {id} not found"));
    let session = app.commands.session(&app.scope, &id).ok_or_else(unknown)?;
    let envs = fields.envs.unwrap_or_default();
    let run = ShellRun {
        script: Script { code: fields.command, envs, keeps_cwd: true, ..Script::default() },
        cwd: fields.cwd.filter(|cwd| !cwd.is_empty()),
        timeout: fields.timeout.filter(|timeout| *timeout > 0).map_or(DEFAULT_TIMEOUT, super::timeout),
    };
    let started_at = SystemTime::now();
    let output = match session.run(run).await {
        Err(Error::NotFound(_)) => return Err(unknown()),
        started => started?,
    };
    Ok(output_stream(Event::init(session.id()), output, encoder, move |ended| {
        outcome::shell_event(started_at, &ended)
    }))
}

async fn delete(id: String, app: Scoped) -> Answer {
    let unknown = || ApiError::of(ErrorCode::ContextNotFound, format!("session {id} not found"));
    app.commands.session(&app.scope, &id).ok_or_else(unknown)?.delete().await;
    done()
}
