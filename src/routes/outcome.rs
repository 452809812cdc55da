//! Turns the way in which code ended into a last event or a status. OpenSandbox words this differently
//! for isolated sessions and for the host, and clients match on its words.

use std::time::SystemTime;

use execd_actors::{Command, Run};
use execd_api::command::CommandStatus;
use execd_api::{Event, Failure, RunReport, StopReason, Time, milliseconds};
use execd_shell::log::Log;
use execd_shell::{self as shell, Ending, Outcome};

/// The exit code of a command that could not be started.
const START_FAILURE_CODE: i32 = 255;
const HOST_ERROR_NAME: &str = "CommandExecError";

/// -1 if the code did not exit by itself.
fn exit_code(ending: &Ending) -> i32 {
    if let Ending::Exit(code) = ending { *code } else { -1 }
}

fn stop_reason(ending: &Ending) -> Option<StopReason> {
    let Ending::Stopped(reason) = ending else { return None };
    Some(match reason {
        shell::StopReason::Timeout => StopReason::Timeout,
        shell::StopReason::Interrupted => StopReason::Interrupted,
        shell::StopReason::Quota => StopReason::Quota,
    })
}

fn execution_time(started_at: SystemTime, finished_at: SystemTime) -> u64 {
    milliseconds(finished_at.duration_since(started_at).unwrap_or_default())
}

/// The `error` of a status: how the code failed, and then how its log did.
fn with_log_failure(failure: Option<String>, log: Option<&Log>) -> Option<String> {
    let failures = failure.into_iter().chain(log.and_then(Log::failure));
    failures.reduce(|first, second| format!("{first}; {second}"))
}

/// Why the code of an isolated run did not exit by itself.
fn run_failure(ending: &Ending) -> Option<String> {
    Some(match ending {
        Ending::Exit(_) => return None,
        Ending::Signal(signal) => format!("the shell was killed by signal {signal}"),
        Ending::Stopped(shell::StopReason::Timeout) => "context deadline exceeded".into(),
        Ending::Terminated => "session terminated".into(),
        Ending::Stopped(shell::StopReason::Interrupted) => "the run was interrupted".into(),
        Ending::Stopped(shell::StopReason::Quota) => "the session's layers outgrew their cap".into(),
    })
}

pub fn run_report(run: &Run, outcome: Option<&Outcome>) -> RunReport {
    RunReport {
        run_id: run.id,
        started_at: Time(run.started_at),
        finished_at: outcome.map(|outcome| Time(outcome.finished_at)),
        exit_code: outcome.map(|outcome| match &outcome.ending {
            Ending::Signal(signal) => 128 + signal,
            ending => exit_code(ending),
        }),
        reason: outcome.and_then(|outcome| {
            stop_reason(&outcome.ending).or(outcome.out_of_memory.then_some(StopReason::Memory))
        }),
    }
}

/// The `error` in the status of an isolated run.
pub fn run_error(run: &Run, outcome: Option<&Outcome>) -> Option<String> {
    with_log_failure(outcome.and_then(|outcome| run_failure(&outcome.ending)), run.log.as_ref())
}

/// The last event of an isolated run.
pub fn run_event(run: &Run, outcome: &Outcome) -> Event {
    let report = run_report(run, Some(outcome));
    let error = match (run_failure(&outcome.ending), exit_code(&outcome.ending)) {
        (None, 0) => {
            let execution_time = execution_time(run.started_at, outcome.finished_at);
            return Event::ExecutionComplete { run: Some(report), execution_time, exit_code: None };
        }
        (None, code) => Failure::new("ExitError", code),
        (Some(message), _) => Failure::new("RuntimeError", message),
    };
    Event::Error { error: Failure { exit_code: report.exit_code, ..error }, run: Some(report), reason: None }
}

/// How code on the host failed, as Go's `os/exec` says it. `None` for success.
fn host_failure(ending: &Ending) -> Option<String> {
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
        Ending::Signal(15) | Ending::Stopped(shell::StopReason::Interrupted) | Ending::Terminated => {
            "terminated"
        }
        Ending::Signal(9) | Ending::Stopped(_) => "killed",
        Ending::Signal(number) => return Some(format!("signal: {number}")),
    };
    Some(format!("signal: {signal}"))
}

/// The last event of code on the host. `on_success` is the `exit_code` that a completion reports.
fn host_event(started_at: SystemTime, outcome: &Outcome, on_success: Option<i32>) -> Event {
    let Some(failure) = host_failure(&outcome.ending) else {
        let execution_time = execution_time(started_at, outcome.finished_at);
        return Event::ExecutionComplete { run: None, execution_time, exit_code: on_success };
    };
    let code = exit_code(&outcome.ending);
    let error =
        Failure { exit_code: Some(code), traceback: vec![failure], ..Failure::new(HOST_ERROR_NAME, code) };
    Event::Error { run: None, error, reason: stop_reason(&outcome.ending) }
}

/// The last event of a run in a shell session on the host.
pub fn shell_event(started_at: SystemTime, outcome: &Outcome) -> Event {
    host_event(started_at, outcome, None)
}

/// The last event of a command.
pub fn command_event(command: &Command, outcome: &Outcome) -> Event {
    let Some(message) = &command.start_failure else {
        return host_event(command.started_at, outcome, Some(0));
    };
    let error = Failure { traceback: vec![message.clone()], ..Failure::new(HOST_ERROR_NAME, message) };
    Event::Error { run: None, error, reason: None }
}

/// Ends the reply that starts a background command, which goes on running.
pub fn background_event(command: &Command) -> Event {
    let execution_time = execution_time(command.started_at, SystemTime::now());
    Event::ExecutionComplete { run: None, execution_time, exit_code: None }
}

pub fn command_status(command: &Command) -> CommandStatus<'_> {
    let outcome = command.outcome();
    let ending = outcome.as_ref().map(|outcome| &outcome.ending);
    let failure = command.start_failure.clone().or_else(|| host_failure(ending?));
    CommandStatus {
        id: command.id.simple().to_string(),
        content: (&*command.content).into(),
        background: command.background,
        running: outcome.is_none(),
        started_at: Time(command.started_at),
        finished_at: outcome.as_ref().map(|outcome| Time(outcome.finished_at)),
        exit_code: command.start_failure.as_ref().map(|_| START_FAILURE_CODE).or(ending.map(exit_code)),
        error: with_log_failure(failure, command.log().as_ref()),
        reason: ending.and_then(stop_reason),
    }
}
