//! Starting runs, and following or stopping them.

use std::sync::Arc;

use execd_actors::spec::seconds;
use execd_actors::{Run, RunRequest, Session};
use execd_api::{Event, isolated as api};
use execd_shell::Script;
use hyper::StatusCode;

use crate::App;
use crate::http::events::{Frames, output_stream};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply, log_reply};
use crate::routes::Scoped;
use crate::routes::outcome::{run_error, run_event, run_report};

pub const CURSOR_HEADER: &str = "EXECD-ISOLATED-TAIL-CURSOR";

pub fn run_request(request: api::RunRequest) -> Result<RunRequest, ApiError> {
    if request.code.is_empty() {
        return Err(ApiError::invalid("code is empty"));
    }
    let script = Script {
        separate_stderr: request.separate_stderr == Some(true) && !request.is_background(),
        code: request.code,
        envs: request.envs.unwrap_or_default(),
        cwd: request.cwd.filter(|cwd| !cwd.as_os_str().is_empty()),
        keeps_cwd: false,
        stdin: request.stdin,
    };
    script.check().map_err(ApiError::invalid)?;
    Ok(RunRequest { script, timeout: request.timeout_seconds.map(seconds) })
}

pub async fn start(id: String, query: Query, body: Body, app: Scoped) -> Answer {
    let session = app.sessions.get(&id)?;
    let request: api::RunRequest = body.json()?;
    let frames = Frames::for_query(&query)?;
    if request.is_background() {
        let run = session.run_in_background(run_request(request)?.script).await?;
        return Ok(json_reply(StatusCode::ACCEPTED, &run_status(&session, &run)));
    }
    let encoder = app.encoder(frames, request.encoding)?;
    let (run, output) = session.run(run_request(request)?).await?;
    Ok(output_stream(Event::init(run.id), output, encoder, move |outcome| run_event(&run, &outcome)))
}

fn run_status(session: &Session, run: &Run) -> api::RunStatus {
    let outcome = run.outcome();
    api::RunStatus {
        report: run_report(run, outcome.as_ref()),
        error: run_error(run, outcome.as_ref()),
        running: outcome.is_none(),
        session_id: session.id(),
    }
}

pub async fn status(id: String, run_id: String, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    Ok(json_reply(StatusCode::OK, &run_status(&session, &*session.find_run(&run_id).await?)))
}

pub async fn stop(id: String, run_id: String, app: Arc<App>) -> Answer {
    app.sessions.get(&id)?.find_run(&run_id).await?.stop().await;
    done()
}

pub async fn logs(id: String, run_id: String, query: Query, app: Arc<App>) -> Answer {
    let cursor = query.parse("cursor", "a byte offset of 0 or more")?.unwrap_or(0);
    let run = app.sessions.get(&id)?.find_run(&run_id).await?;
    let log = run.log.as_ref().ok_or_else(|| ApiError::invalid("only a background run has a log"))?;
    Ok(log_reply(log, cursor, CURSOR_HEADER))
}
