//! One run, from its admission to its outcome.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_budget::{BodyCharge, Reservation};
use execd_shell::log::Log;
use execd_shell::{Ending, Outcome, Output, Script, Shell, StopReason};
use execd_sys::failpoint;
use ractor::ActorRef;
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use super::actor::Message;
use super::admission::{Lease, Work};
use super::ending::{Cause, end_if_panicking};
use super::{Session, Status};
use crate::error::Error;
use crate::metrics::{self, Timer};

/// What a session's logs keep even when its layers fill its cap, so that a run can still say what went wrong.
const MIN_LOG_BYTES: u64 = 128 << 10;

pub struct RunRequest {
    /// It must have passed its `check`.
    pub script: Script,
    /// For a foreground run; zero means none. If absent, the session's default applies.
    pub timeout: Option<Duration>,
}

pub struct Run {
    pub id: Uuid,
    pub started_at: SystemTime,
    /// Only a background run has one.
    pub log: Option<Log>,
    /// The ending that was asked for first.
    demanded: watch::Sender<Option<Ending>>,
    outcome: watch::Sender<Option<Outcome>>,
}

impl Run {
    fn new(log: Option<Log>) -> Arc<Self> {
        let (demanded, outcome) = Default::default();
        Arc::new(Self { id: Uuid::new_v4(), started_at: SystemTime::now(), log, demanded, outcome })
    }

    pub fn is_background(&self) -> bool {
        self.log.is_some()
    }

    /// `None` while it runs.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome.borrow().clone()
    }

    pub(super) fn demand(&self, ending: Ending) {
        self.demanded.send_modify(|demanded| *demanded = demanded.take().or(Some(ending)));
    }

    async fn demanded(&self) {
        drop(self.demanded.subscribe().wait_for(Option::is_some).await);
    }

    /// Ends the run and every process that it started, and waits for that.
    pub async fn stop(&self) {
        self.demand(Ending::Stopped(StopReason::Interrupted));
        drop(self.outcome.subscribe().wait_for(Option::is_some).await);
    }
}

/// Gives an outcome to a run that never started or whose task panicked. Someone may be waiting to stop it.
struct OutcomeGuard(Arc<Run>);

impl Drop for OutcomeGuard {
    fn drop(&mut self) {
        if self.0.outcome().is_none() {
            self.0.outcome.send_replace(Some(Ending::Terminated.into()));
        }
    }
}

/// Tells the actor that a run is over, however its task ends.
struct RunGuard {
    actor: ActorRef<Message>,
    id: Uuid,
    own_shell: bool,
    _slot: Reservation,
}

impl RunGuard {
    /// From now on, a new run waits for the session's shell instead of overlapping this one.
    fn announce_end(&self) {
        if self.own_shell {
            drop(self.actor.cast(Message::ShellFinishing));
        }
    }
}

impl Drop for RunGuard {
    fn drop(&mut self) {
        end_if_panicking(&self.actor);
        self.announce_end();
        drop(self.actor.cast(Message::RunEnded(self.id)));
    }
}

/// A run's output if it is in the foreground, or why it did not start.
type Started = oneshot::Sender<Result<Option<Output>, Error>>;

impl Session {
    /// Dropping the output before its end interrupts the run.
    pub async fn run(&self, request: RunRequest) -> Result<(Arc<Run>, Output), Error> {
        let run = Run::new(None);
        let output = self.launch(run.clone(), request).await?;
        Ok((run, output.expect("a foreground run hands over its output")))
    }

    pub async fn run_in_background(&self, script: Script) -> Result<Arc<Run>, Error> {
        let layer_bytes = self.meter().frozen_bytes() + self.meter().stored_bytes();
        let log = Log::in_session(self.0.shared.spill_directory(), self.id(), self.log_limit(layer_bytes));
        let run = Run::new(Some(log));
        self.launch(run.clone(), RunRequest { script, timeout: Some(Duration::ZERO) }).await?;
        Ok(run)
    }

    /// Trims its logs to what `layer_bytes` leave of its cap. So logs never end a session.
    pub fn trim_logs(&self, layer_bytes: u64) {
        Log::set_session_limit(self.id(), self.log_limit(layer_bytes));
    }

    fn log_limit(&self, layer_bytes: u64) -> u64 {
        self.meter().max_bytes().saturating_sub(layer_bytes).max(MIN_LOG_BYTES)
    }

    pub async fn find_run(&self, id: &str) -> Result<Arc<Run>, Error> {
        let id = id.parse().map_err(|_| Error::NotFound(format!("the session has no run {id}")))?;
        self.ask(|reply| Message::FindRun(id, reply)).await
    }

    async fn launch(&self, run: Arc<Run>, request: RunRequest) -> Result<Option<Output>, Error> {
        let (started, start) = oneshot::channel();
        let (session, slot) = (self.clone(), execd_budget::RUNS.try_reserve(1)?);
        let body_charge = BodyCharge::current();
        tokio::spawn(async move {
            let run = OutcomeGuard(run);
            session.run_to_end(&run.0, request, body_charge, slot, started).await;
        });
        match (start.await.unwrap_or_else(|_| Err(Error::no_session(self.id()))), self.summary()) {
            (Err(Error::Io(_)), summary) if summary.status != Status::Active => Err(self.has_ended()),
            (started, _) => started,
        }
    }

    async fn run_to_end(
        &self,
        run: &Arc<Run>,
        mut request: RunRequest,
        body_charge: BodyCharge,
        slot: Reservation,
        started: Started,
    ) {
        let timer = Timer::start("run");
        let mut admission = match self.admit(Work::Run(run.clone())).await {
            Ok(admission) => admission,
            Err(error) => {
                drop(slot);
                return drop(started.send(Err(error)));
            }
        };
        let mut lease: Lease = admission.lease.take().expect("a run is admitted with a lease");
        let guard = RunGuard {
            actor: self.0.actor.clone(),
            id: run.id,
            own_shell: lease.owner.is_some(),
            _slot: slot,
        };
        if started.is_closed() {
            // The client left while the run waited for its turn.
            return drop(guard);
        }
        // This reads a counter in the kernel's memory, so it cannot block.
        let memory_kills = || self.group().map_or(0, |group| group.memory_kills());
        let kills_before = memory_kills();
        let begun = async {
            let shell = lease.ready_shell().await?;
            let (output, finish) = shell.begin(&mut request.script).await?;
            Ok::<_, Error>((shell, output, finish))
        };
        let (shell, output, mut finish) = match begun.await {
            Ok(begun) => begun,
            Err(error) => {
                drop((guard, admission, started.send(Err(error))));
                return lease.settle().await;
            }
        };
        let timeout = request.timeout.unwrap_or(self.spec().run_timeout);
        drop((request, body_charge));

        // A background run holds no admission, so it cannot hold off a commit.
        let (admission, recorder) = match run.log.clone() {
            Some(log) => {
                drop((admission, started.send(Ok(None))));
                (None, Some(tokio::spawn(async move { log.record(output).await })))
            }
            None => {
                drop(started.send(Ok(Some(output))));
                (Some(admission), None)
            }
        };
        failpoint::hit("run");
        let ending = self.supervise(run, &guard, shell, timeout, &mut finish).await;
        let out_of_memory =
            matches!(ending, Ending::Exit(1..) | Ending::Signal(_)) && memory_kills() > kills_before;
        let outcome = Outcome { out_of_memory, ..ending.into() };
        metrics::finish_run(timer, &outcome);
        self.record_host_writes();
        // The actor must hear of the end before the client does, or the client's next run would
        // count as overlapping this one, and its changes to the shell's state would be dropped.
        drop((guard, admission));
        drop(finish.send(outcome.clone()));
        if let Some(recorder) = recorder {
            drop(recorder.await);
        }
        run.outcome.send_replace(Some(outcome));
        if lease.shell.as_ref().is_some_and(Shell::must_save) {
            // Lets the reply go out before the shell starts on its snapshot.
            tokio::task::yield_now().await;
        }
        lease.settle().await;
    }

    async fn supervise(
        &self,
        run: &Run,
        guard: &RunGuard,
        shell: &mut Shell,
        timeout: Duration,
        reader: &mut oneshot::Sender<Outcome>,
    ) -> Ending {
        let finished = tokio::select! {
            biased;
            () = run.demanded() => None,
            ending = shell.finished() => Some(ending),
            () = reader.closed() => None,
            () = tokio::time::sleep(timeout), if !timeout.is_zero() => {
                run.demand(Ending::Stopped(StopReason::Timeout));
                None
            }
        };
        let ending = match finished {
            Some(Ending::Terminated) => run.demanded.borrow().clone().unwrap_or(Ending::Terminated),
            Some(ending) => ending,
            None => {
                guard.announce_end();
                shell.stop().await;
                run.demanded.borrow().clone().unwrap_or(Ending::Stopped(StopReason::Interrupted))
            }
        };
        // A quick writer can finish between two of the quota actor's scans.
        if ending != Ending::Terminated && self.meter().is_over().await {
            drop(self.end(Cause::Quota).await);
            return Ending::Stopped(StopReason::Quota);
        }
        ending
    }
}
