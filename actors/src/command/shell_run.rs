//! What a shell session on the host does at each stage of a run. The run itself, with its timeout, is
//! `ShellLease::run` in `execd_shell`.

use execd_budget::Reservation;
use execd_shell::{Ending, HostShellExecutor, LeaseId, Outcome, Output, RunHooks, ShellLease, StopSignal};
use execd_sys::failpoint;
use ractor::ActorRef;

use super::shell_session::{Message, RunReply, ShellRun};
use crate::error::Error;
use crate::host_writes;
use crate::metrics::Timer;

/// `slots` count the run among its session's runs, and among all.
pub(super) async fn run_to_end(
    actor: ActorRef<Message>,
    mut lease: ShellLease<HostShellExecutor>,
    slots: [Reservation; 2],
    run: ShellRun,
    started: RunReply,
    stop: &StopSignal,
) {
    if started.is_closed() {
        // The client left while the run waited. The slots must be free before the next run is tried.
        drop(slots);
        return lease.give_back();
    }
    let mut hooks = HostRun {
        actor,
        lease: lease.id(),
        started: Some(started),
        slots: Some(slots),
        timer: Some(Timer::start_on_host("run_in_session")),
    };
    lease.run(run.script, run.timeout, stop, &mut hooks).await;
    // A delete waits for this task, and has no use for the shell's state.
    tokio::select! {
        biased;
        () = stop.requested() => {}
        () = lease.save_and_give_back() => {}
    }
}

struct HostRun {
    actor: ActorRef<Message>,
    lease: LeaseId,
    started: Option<RunReply>,
    slots: Option<[Reservation; 2]>,
    timer: Option<Timer>,
}

impl HostRun {
    fn answer(&mut self, result: Result<Output, Error>) {
        if let Some(started) = self.started.take() {
            let _ = started.send(result);
        }
    }

    fn announce_end(&mut self, succeeded: bool) {
        if let Some(timer) = self.timer.take() {
            timer.finish(succeeded);
        }
        host_writes::record_anywhere();
        self.slots = None;
        let _ = self.actor.cast(Message::RunEnding(self.lease));
    }
}

impl RunHooks for HostRun {
    fn failed_to_start(&mut self, error: execd_shell::Error) {
        self.announce_end(false);
        self.answer(Err(error.into()));
    }

    fn started(&mut self, output: Output) {
        self.answer(Ok(output));
        failpoint::hit("shell-run");
    }

    fn stopping(&mut self) {
        let _ = self.actor.cast(Message::RunEnding(self.lease));
    }

    async fn ended(&mut self, ending: Ending) -> Outcome {
        self.announce_end(ending == Ending::Exit(0));
        ending.into()
    }
}
