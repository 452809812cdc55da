//! What a shell session does at each stage of a run. The run itself, with its timeout, is
//! `ShellLease::run` in `execd_shell`.

use execd_budget::Reservation;
use execd_shell::{Ending, LeaseId, Outcome, Output, RunHooks, ShellGroup, ShellLease, StopSignal};
use execd_sys::failpoint;
use ractor::ActorRef;

use super::shell_session::{Message, RunReply, ShellRun};
use crate::error::Error;
use crate::metrics::Timer;
use crate::session::{Admission, Entered};

/// What a run needs to start.
pub(super) struct Lent {
    pub lease: ShellLease<ShellGroup>,
    /// They count the run among its session's runs, and among all.
    pub slots: [Reservation; 2],
    pub place: Entered,
    pub admission: Option<Admission>,
}

pub(super) async fn run_to_end(
    actor: ActorRef<Message>,
    Lent { mut lease, slots, place, admission }: Lent,
    run: ShellRun,
    started: RunReply,
    stop: &StopSignal,
) {
    if started.is_closed() {
        // The client left while the run waited. The slots must be free before the next run is tried.
        drop(slots);
        return lease.give_back();
    }
    let mut hooks = SessionRun {
        actor,
        lease: lease.id(),
        started: Some(started),
        slots: Some(slots),
        place,
        admission,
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

struct SessionRun {
    actor: ActorRef<Message>,
    lease: LeaseId,
    started: Option<RunReply>,
    slots: Option<[Reservation; 2]>,
    place: Entered,
    /// Held until the run has started.
    admission: Option<Admission>,
    timer: Option<Timer>,
}

impl SessionRun {
    fn answer(&mut self, result: Result<Output, Error>) {
        self.admission = None;
        if let Some(started) = self.started.take() {
            let _ = started.send(result);
        }
    }

    fn announce_end(&mut self, succeeded: bool) {
        if let Some(timer) = self.timer.take() {
            timer.finish(succeeded);
        }
        self.place.record_writes();
        self.slots = None;
        let _ = self.actor.cast(Message::RunEnding(self.lease));
    }
}

impl RunHooks for SessionRun {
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
