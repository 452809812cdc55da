//! Starting runs, and following or stopping them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use execd_actors::{Run, RunRequest, Session};
use execd_shell::{Ending, Outcome, Script, StopReason};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::create::seconds;
use crate::App;
use crate::http::events::{Encoding, Frames, OutputEncoder, stream_output};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply, rfc3339};
use crate::routes::command::{log_reply, with_log_failure};

const CURSOR_HEADER: &str = "EXECD-ISOLATED-TAIL-CURSOR";

/// `hooks` is among the fields that are ignored: they are the client's own callbacks.
#[derive(Deserialize)]
#[serde(expecting = "an object with `code`")]
pub struct Fields {
    code: String,
    envs: Option<BTreeMap<String, String>>,
    cwd: Option<PathBuf>,
    stdin: Option<String>,
    timeout_seconds: Option<u64>,
    background: Option<bool>,
    separate_stderr: Option<bool>,
    encoding: Option<Encoding>,
}

impl Fields {
    pub fn is_background(&self) -> bool {
        self.background == Some(true)
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding.unwrap_or_default()
    }

    pub fn into_request(self) -> Result<RunRequest, ApiError> {
        if self.code.is_empty() {
            return Err(ApiError::invalid("code is empty"));
        }
        let script = Script {
            separate_stderr: self.separate_stderr == Some(true) && !self.is_background(),
            code: self.code,
            envs: self.envs.unwrap_or_default(),
            cwd: self.cwd.filter(|cwd| !cwd.as_os_str().is_empty()),
            keeps_cwd: false,
            stdin: self.stdin,
        };
        script.check().map_err(ApiError::invalid)?;
        Ok(RunRequest { script, timeout: self.timeout_seconds.map(seconds) })
    }
}

pub async fn start(id: String, query: Query, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let (fields, frames): (Fields, _) = (body.json()?, Frames::for_query(&query)?);
    if fields.is_background() {
        let run = session.run_in_background(fields.into_request()?.script).await?;
        return Ok(json_reply(StatusCode::ACCEPTED, &run_status(&session, &run)));
    }
    let encoder = OutputEncoder::new(frames, fields.encoding(), app.settings.get().line_endings);
    let (run, output) = session.run(fields.into_request()?).await?;
    Ok(stream_output(run.id.to_string(), output, encoder, move |frames, outcome| {
        last_event(frames, &run, &outcome)
    }))
}

/// What the last event and the status have in common.
#[derive(Serialize)]
struct Report {
    run_id: Uuid,
    started_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Extended<T> {
    #[serde(flatten)]
    report: Report,
    #[serde(flatten)]
    more: T,
}

fn report(run: &Run, outcome: Option<&Outcome>) -> Report {
    let ending = outcome.map(|outcome| &outcome.ending);
    Report {
        run_id: run.id,
        started_at: rfc3339(run.started_at),
        finished_at: outcome.map(|outcome| rfc3339(outcome.finished_at)),
        exit_code: ending.map(|ending| match ending {
            Ending::Exit(code) => *code,
            Ending::Signal(signal) => 128 + signal,
            Ending::Stopped(_) | Ending::Terminated => -1,
        }),
        reason: match ending {
            Some(Ending::Stopped(StopReason::Timeout)) => Some("timeout"),
            Some(Ending::Stopped(StopReason::Interrupted)) => Some("interrupted"),
            Some(Ending::Stopped(StopReason::Quota)) => Some("quota"),
            _ => outcome.is_some_and(|outcome| outcome.out_of_memory).then_some("memory"),
        },
    }
}

/// Why the code did not get to exit by itself.
fn failure(ending: &Ending) -> Option<String> {
    Some(match ending {
        Ending::Exit(_) => return None,
        Ending::Signal(signal) => format!("the shell was killed by signal {signal}"),
        // OpenSandbox's words, which clients match on.
        Ending::Stopped(StopReason::Timeout) => "context deadline exceeded".into(),
        Ending::Terminated => "session terminated".into(),
        Ending::Stopped(StopReason::Interrupted) => "the run was interrupted".into(),
        Ending::Stopped(StopReason::Quota) => "the session's layers outgrew their cap".into(),
    })
}

pub fn last_event(frames: &mut Frames, run: &Run, outcome: &Outcome) {
    let report = report(run, Some(outcome));
    let (name, value) = match (failure(&outcome.ending), report.exit_code.unwrap_or_default()) {
        (None, 0) => {
            let elapsed = outcome.finished_at.duration_since(run.started_at).unwrap_or_default();
            let more = json!({ "execution_time": elapsed.as_millis() });
            return frames.event("execution_complete", Extended { report, more });
        }
        (None, code) => ("ExitError", code.to_string()),
        (Some(message), _) => ("RuntimeError", message),
    };
    let more = json!({ "error": { "ename": name, "evalue": value, "traceback": [], "exit_code": report.exit_code } });
    frames.event("error", Extended { report, more });
}

fn run_status(session: &Session, run: &Run) -> impl Serialize + use<> {
    let outcome = run.outcome();
    let mut more = json!({ "session_id": session.id(), "running": outcome.is_none() });
    let failure = outcome.as_ref().and_then(|outcome| failure(&outcome.ending));
    if let Some(message) = with_log_failure(failure, run.log.as_ref()) {
        more["error"] = message.into();
    }
    Extended { report: report(run, outcome.as_ref()), more }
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
