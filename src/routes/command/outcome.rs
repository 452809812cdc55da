//! How a host command or session run ended, in the words of OpenSandbox's daemon.

use std::time::SystemTime;

use execd_actors::Command;
use execd_shell::{Ending, Outcome, StopReason};
use serde::Serialize;
use serde_json::json;

use super::log_reply::with_log_failure;
use crate::http::events::Frames;
use crate::http::rfc3339;

/// The status of a command that could not be started.
const START_FAILURE_CODE: i32 = 255;

fn exit_code(ending: &Ending) -> i32 {
    if let Ending::Exit(code) = ending { *code } else { -1 }
}

fn reason(ending: &Ending) -> Option<StopReason> {
    if let Ending::Stopped(reason) = ending { Some(*reason) } else { None }
}

/// `None` for success.
fn failure(ending: &Ending) -> Option<String> {
    let signal = match ending {
        Ending::Exit(0) => return None,
        Ending::Exit(code) => return Some(format!("exit status {code}")),
        Ending::Signal(1) => "hangup",
        Ending::Signal(2) => "interrupt",
        Ending::Signal(3) => "quit",
        Ending::Signal(4) => "illegal instruction",
        Ending::Signal(6) => "aborted",
        Ending::Signal(8) => "floating point exception",
        Ending::Signal(11) => "segmentation fault",
        Ending::Signal(13) => "broken pipe",
        Ending::Signal(15) | Ending::Stopped(StopReason::Interrupted) | Ending::Terminated => "terminated",
        Ending::Signal(9) | Ending::Stopped(_) => "killed",
        Ending::Signal(number) => return Some(format!("signal: {number}")),
    };
    Some(format!("signal: {signal}"))
}

pub fn completion(
    frames: &mut Frames,
    started_at: SystemTime,
    finished_at: SystemTime,
    exit_code: Option<i32>,
) {
    let elapsed = finished_at.duration_since(started_at).unwrap_or_default();
    let mut fields = json!({ "execution_time": elapsed.as_millis() });
    if let Some(code) = exit_code {
        fields["exit_code"] = code.into();
    }
    frames.event("execution_complete", fields);
}

/// `on_success` is the `exit_code` of a completion, which only a foreground command's has.
pub fn last_event(frames: &mut Frames, started_at: SystemTime, outcome: &Outcome, on_success: Option<i32>) {
    let Some(failure) = failure(&outcome.ending) else {
        return completion(frames, started_at, outcome.finished_at, on_success);
    };
    let code = exit_code(&outcome.ending);
    let error = json!({ "ename": "CommandExecError", "evalue": code.to_string(), "traceback": [failure], "exit_code": code });
    let mut fields = json!({ "error": error });
    if let Some(reason) = reason(&outcome.ending) {
        fields["reason"] = json!(reason);
    }
    frames.event("error", fields);
}

pub fn start_failure(frames: &mut Frames, message: &str) {
    let error = json!({ "ename": "CommandExecError", "evalue": message, "traceback": [message] });
    frames.event("error", json!({ "error": error }));
}

#[derive(Serialize)]
pub struct Status<'a> {
    id: String,
    content: &'a str,
    background: bool,
    pub running: bool,
    started_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<StopReason>,
}

pub fn status(command: &Command) -> Status<'_> {
    let outcome = command.outcome();
    let ending = outcome.as_ref().map(|outcome| &outcome.ending);
    Status {
        id: command.id.simple().to_string(),
        content: &command.content,
        background: command.background,
        running: outcome.is_none(),
        started_at: rfc3339(command.started_at),
        finished_at: outcome.as_ref().map(|outcome| rfc3339(outcome.finished_at)),
        exit_code: command.start_failure.as_ref().map(|_| START_FAILURE_CODE).or(ending.map(exit_code)),
        error: with_log_failure(
            command.start_failure.clone().or_else(|| failure(ending?)),
            command.log().as_ref(),
        ),
        reason: ending.and_then(reason),
    }
}
