//! What an isolated session does at each stage of a run. The run itself, with its timeout, is
//! `ShellLease::run` in `execd_shell`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_budget::{BodyCharge, Reservation};
use execd_shell::log::Log;
use execd_shell::{Ending, LeaseId, Outcome, Output, RunHooks, Script, StopReason, StopSignal};
use execd_sys::failpoint;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::admission::{Admission, Work};
use super::ending::Cause;
use super::message::Message;
use super::{Session, Status};
use crate::error::Error;
use crate::metrics::{self, Timer};
use crate::spawn_on_drop::SpawnOnDrop;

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
    stop: StopSignal,
    outcome: watch::Sender<Option<Outcome>>,
}

impl Run {
    fn new(log: Option<Log>) -> Arc<Self> {
        Arc::new(Self {
            id: Uuid::new_v4(),
            started_at: SystemTime::now(),
            log,
            stop: StopSignal::default(),
            outcome: watch::Sender::default(),
        })
    }

    pub fn is_background(&self) -> bool {
        self.log.is_some()
    }

    /// `None` while it runs.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome.borrow().clone()
    }

    pub(super) fn request_stop(&self, ending: Ending) {
        self.stop.request(ending);
    }

    /// Ends the run and every process that it started, and waits for that.
    pub async fn stop(&self) {
        self.request_stop(Ending::Stopped(StopReason::Interrupted));
        let _ = self.outcome.subscribe().wait_for(Option::is_some).await;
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

/// A run's output if it is in the foreground, or why it did not start.
type Started = oneshot::Sender<Result<Option<Output>, Error>>;

impl Session {
    /// Dropping the output before its end interrupts the run.
    pub async fn run(&self, request: RunRequest) -> Result<(Arc<Run>, Output), Error> {
        let run = Run::new(None);
        let output = self.spawn_run(run.clone(), request).await?;
        Ok((run, output.expect("a foreground run hands over its output")))
    }

    pub async fn run_in_background(&self, script: Script) -> Result<Arc<Run>, Error> {
        let layer_bytes = self.meter().lower_bytes() + self.meter().stored_bytes();
        let log = Log::in_session(self.0.shared.spill_directory(), self.id(), self.log_limit(layer_bytes));
        let run = Run::new(Some(log));
        self.spawn_run(run.clone(), RunRequest { script, timeout: Some(Duration::ZERO) }).await?;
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

    async fn spawn_run(&self, run: Arc<Run>, request: RunRequest) -> Result<Option<Output>, Error> {
        let (started, start) = oneshot::channel();
        let session = self.clone();
        let slot = execd_budget::RUNS.try_reserve(1)?;
        let body_charge = BodyCharge::current();
        let work = SpawnOnDrop::new(async move {
            let run = OutcomeGuard(run);
            session.run_to_end(&run.0, request, body_charge, slot, started).await;
        });
        match (
            work.run_until(start).await.unwrap_or_else(|_| Err(Error::no_session(self.id()))),
            self.summary(),
        ) {
            (Err(Error::Io(_)), summary) if summary.status != Status::Active => Err(self.has_ended()),
            (started, _) => started,
        }
    }

    async fn run_to_end(
        &self,
        run: &Arc<Run>,
        request: RunRequest,
        body_charge: BodyCharge,
        slot: Reservation,
        started: Started,
    ) {
        let timer = Timer::start("run");
        let mut admission = match self.admit(Work::Run(run.clone())).await {
            Ok(admission) => admission,
            Err(error) => {
                // The slot must be free before the client can try again.
                drop(slot);
                let _ = started.send(Err(error));
                return;
            }
        };
        let mut lease = admission.lease.take().expect("a run is admitted with a lease");
        let has_client_left = started.is_closed();
        let mut hooks = IsolatedRun {
            session: self.clone(),
            run: run.clone(),
            lease: lease.id(),
            admission: Some(admission),
            slot: Some(slot),
            body_charge: Some(body_charge),
            started: Some(started),
            timer: Some(timer),
            recorder: None,
            memory_kills_before: self.memory_kills(),
        };
        if has_client_left {
            hooks.announce_end();
        } else {
            let timeout = request.timeout.unwrap_or(self.spec().run_timeout);
            lease.run(request.script, timeout, &run.stop, &mut hooks).await;
        }
        lease.save_and_give_back().await;
    }

    /// This reads a counter in the kernel's memory, so it cannot block.
    fn memory_kills(&self) -> u64 {
        self.group().map_or(0, |group| group.memory_kills())
    }
}

/// What an admitted run holds. Each part is released at the stage that no longer needs it.
struct IsolatedRun {
    session: Session,
    run: Arc<Run>,
    lease: LeaseId,
    admission: Option<Admission>,
    /// `None` once the actor has been told of the end.
    slot: Option<Reservation>,
    body_charge: Option<BodyCharge>,
    started: Option<Started>,
    timer: Option<Timer>,
    /// The task that copies a background run's output to its log.
    recorder: Option<JoinHandle<()>>,
    memory_kills_before: u64,
}

impl IsolatedRun {
    fn tell_actor(&self, message: Message) {
        let _ = self.session.0.actor.cast(message);
    }

    fn answer(&mut self, result: Result<Option<Output>, Error>) {
        self.body_charge = None;
        if let Some(started) = self.started.take() {
            let _ = started.send(result);
        }
    }

    /// Releases the run's slot and admission, and sends `RunEnded`. A second call does nothing.
    fn announce_end(&mut self) {
        if self.slot.take().is_some() {
            let was_admitted = self.admission.take().map(Admission::release_silently).is_some();
            self.tell_actor(Message::RunEnded { id: self.run.id, lease: self.lease, was_admitted });
        }
    }
}

impl RunHooks for IsolatedRun {
    fn failed_to_start(&mut self, error: execd_shell::Error) {
        self.announce_end();
        let plan = self.session.mounts().plan.clone();
        let has_no_shell =
            plan.as_ref().and_then(|plan| plan.image.as_ref()).is_some_and(|image| image.shell.is_none());
        self.answer(Err(match error {
            execd_shell::Error::Io(error) if has_no_shell => {
                Error::Invalid(format!("a run needs a shell, and the image has neither bash nor sh: {error}"))
            }
            error => error.into(),
        }));
    }

    fn started(&mut self, output: Output) {
        match self.run.log.clone() {
            Some(log) => {
                // A background run holds no admission, so it cannot hold off a commit.
                self.admission = None;
                self.answer(Ok(None));
                self.recorder = Some(tokio::spawn(async move { log.record(output).await }));
            }
            None => self.answer(Ok(Some(output))),
        }
        failpoint::hit("run");
    }

    fn stopping(&mut self) {
        self.tell_actor(Message::RunStopping(self.lease));
    }

    async fn ended(&mut self, mut ending: Ending) -> Outcome {
        // A quick writer can finish between two of the quota actor's scans.
        if ending != Ending::Terminated && self.session.meter().is_over().await {
            let _ = self.session.end(Cause::Quota).await;
            ending = Ending::Stopped(StopReason::Quota);
        }
        let out_of_memory = matches!(ending, Ending::Exit(1..) | Ending::Signal(_))
            && self.session.memory_kills() > self.memory_kills_before;
        let outcome = Outcome { out_of_memory, ..ending.into() };
        if let Some(timer) = self.timer.take() {
            metrics::finish_run(timer, &outcome);
        }
        self.session.record_host_writes();
        self.announce_end();
        outcome
    }

    /// A background run counts as finished only when its log is complete.
    async fn reported(&mut self, outcome: Outcome) {
        if let Some(recorder) = self.recorder.take() {
            let _ = recorder.await;
        }
        self.run.outcome.send_replace(Some(outcome));
    }
}

/// The actor also hears of a run whose task panics or is dropped.
impl Drop for IsolatedRun {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Nothing watches the run's processes any more, so no other work may be admitted beside them.
            self.tell_actor(Message::end(Cause::Panicked));
        }
        self.announce_end();
    }
}
