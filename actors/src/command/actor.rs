//! One command: its record, and the actor that waits for it or stops it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_budget::Reservation;
use execd_shell::log::{FollowError, Log};
use execd_shell::{Ending, Outcome, Output, StopReason};
use execd_sys::process::{Exit, Process, StopScope};
use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::output::{CommandRecording, Offsets, OutputReader, record};
use super::records::Records;
use super::request::Started;
use crate::metrics::Timer;
use crate::session::Entered;

/// Between an interrupt's SIGTERM and its SIGKILL.
const INTERRUPT_GRACE: Duration = Duration::from_secs(3);
const SHUTDOWN_GRACE: Duration = Duration::from_millis(250);

pub struct Command {
    pub id: Uuid,
    /// The sandbox that it runs in.
    pub(super) owner: Option<Uuid>,
    pub content: String,
    pub background: bool,
    pub started_at: SystemTime,
    /// Why it never ran.
    pub start_failure: Option<String>,
    pub(super) recording: CommandRecording,
    /// Only while it runs: a stopped actor's mailbox would be most of a record's memory.
    pub(super) actor: Mutex<Option<ActorRef<Ending>>>,
}

impl Command {
    /// `None` while it runs. Once there is one, all output is in the log.
    pub fn outcome(&self) -> Option<Outcome> {
        self.recording.end()
    }

    /// A background command's standard output and error, merged.
    pub fn log(&self) -> Option<Log> {
        self.recording.logs().filter(|_| self.background).map(|[stdout, _]| stdout)
    }

    /// Reads the output from `offsets` on. Dropping the reader does not stop the command.
    pub fn follow(&self, offsets: Offsets) -> Result<OutputReader, FollowError> {
        self.recording.follow(offsets).map(OutputReader)
    }

    /// Ends the command and the processes that it started, and waits for that.
    pub async fn interrupt(&self) {
        self.end(Ending::Stopped(StopReason::Interrupted)).await;
    }

    pub(super) async fn end(&self, ending: Ending) {
        if let Some(actor) = &*self.actor.lock() {
            let _ = actor.cast(ending);
        }
        self.recording.finished().await;
    }
}

/// A command in progress. If it is dropped unfinished, as by a panic, its processes are killed.
pub struct Running {
    command: Arc<Command>,
    records: Arc<Records>,
    place: Entered,
    process: Process,
    timeout: Duration,
    finish: Option<oneshot::Sender<Outcome>>,
    ended: CancellationToken,
    recorder: JoinHandle<Outcome>,
    /// Empty once it has ended.
    slots: Vec<Reservation>,
    timer: Option<Timer>,
}

impl Running {
    pub fn new(
        command: Arc<Command>,
        records: Arc<Records>,
        place: Entered,
        Started { process, stdout, stderr }: Started,
        timeout: Duration,
        slots: Vec<Reservation>,
    ) -> Self {
        let (output, finish) = Output::new(stdout, stderr);
        let ended = CancellationToken::new();
        let recorder = tokio::spawn(record(command.recording.clone(), output, ended.clone()));
        Self {
            command,
            records,
            place,
            process,
            timeout,
            finish: Some(finish),
            ended,
            recorder,
            slots,
            timer: Some(Timer::start_on_host("run_command")),
        }
    }

    async fn stop(&self, grace: Duration) {
        self.place.executor().stop(&self.process, StopScope::Session { grace }).await;
    }

    fn conclude(&mut self, outcome: Outcome) {
        // The slots are free before the client hears of the end.
        self.slots.clear();
        if let Some(timer) = self.timer.take() {
            timer.finish(outcome.ending == Ending::Exit(0));
        }
        *self.command.actor.lock() = None;
        self.ended.cancel();
        self.records.finish(&self.command, outcome);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            self.place.executor().kill_group(&self.process);
            self.recorder.abort();
            self.conclude(Ending::Terminated.into());
        }
    }
}

/// Its message says how the command ended, or why to stop it. Only the first counts.
pub struct CommandActor;

impl Actor for CommandActor {
    type Msg = Ending;
    type State = Running;
    type Arguments = Running;

    async fn pre_start(
        &self,
        myself: ActorRef<Ending>,
        running: Running,
    ) -> Result<Running, ActorProcessingErr> {
        let mut process = running.process.clone();
        let timeout = running.timeout;
        *running.command.actor.lock() = Some(myself.clone());
        // It is registered after its actor is set, so that whoever finds it can interrupt it.
        running.records.add(&running.command);
        tokio::spawn(async move {
            let ending = tokio::select! {
                biased;
                exit = process.wait() => match exit {
                    Some(Exit::Code(code)) => Ending::Exit(code),
                    Some(Exit::Signal(signal)) => Ending::Signal(signal),
                    None => Ending::Terminated,
                },
                () = tokio::time::sleep(timeout), if !timeout.is_zero() => Ending::Stopped(StopReason::Timeout),
            };
            let _ = myself.cast(ending);
        });
        Ok(running)
    }

    async fn handle(
        &self,
        myself: ActorRef<Ending>,
        ending: Ending,
        running: &mut Running,
    ) -> Result<(), ActorProcessingErr> {
        let Some(finish) = running.finish.take() else { return Ok(()) };
        match ending {
            Ending::Stopped(StopReason::Interrupted) => running.stop(INTERRUPT_GRACE).await,
            Ending::Stopped(_) => running.stop(Duration::ZERO).await,
            Ending::Terminated => running.stop(SHUTDOWN_GRACE).await,
            _ if running.command.background => {
                running.place.executor().stop(&running.process, StopScope::HangUp).await
            }
            _ => {}
        }
        running.place.record_writes();
        let _ = finish.send(ending.into());
        running.ended.cancel();
        let outcome = (&mut running.recorder).await?;
        running.conclude(outcome);
        myself.stop(None);
        Ok(())
    }
}
