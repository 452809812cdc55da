//! One command on the host: its record, and the actor that sees it to its end.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_budget::Reservation;
use execd_shell::log::Log;
use execd_shell::{Ending, Outcome, Output, StopReason};
use execd_sys::process::host::{signal_group, stop_job};
use execd_sys::process::{Exit, Process};
use parking_lot::{Mutex, MutexGuard};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use rustix::process::Signal;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::feed::{Feed, FollowError, Follower, Offsets};
use super::records::Records;
use super::request::Started;
use crate::metrics::Timer;

/// Between an interrupt's SIGTERM and its SIGKILL.
const INTERRUPT_GRACE: Duration = Duration::from_secs(3);
const SHUTDOWN_GRACE: Duration = Duration::from_millis(250);

pub struct Command {
    pub id: Uuid,
    pub content: String,
    pub background: bool,
    pub started_at: SystemTime,
    /// Why it never ran.
    pub start_failure: Option<String>,
    pub(super) feed: Feed,
    /// Only while it runs: a stopped actor's mailbox would be most of a record's memory.
    pub(super) actor: Mutex<Option<ActorRef<Ending>>>,
}

impl Command {
    /// `None` while it runs. Once there is one, all output is in the log.
    pub fn outcome(&self) -> Option<Outcome> {
        self.feed.outcome()
    }

    /// A background command's standard output and error, merged.
    pub fn log(&self) -> Option<Log> {
        self.feed.stdout_log().filter(|_| self.background)
    }

    /// Reads the output from `cursor` on. Dropping the reader does not stop the command.
    pub fn follow(&self, cursor: Offsets) -> Result<Follower, FollowError> {
        self.feed.follow(cursor)
    }

    /// Ends the command and the processes that it started, and waits for that.
    pub async fn interrupt(&self) {
        self.end(Ending::Stopped(StopReason::Interrupted)).await;
    }

    pub(super) async fn end(&self, ending: Ending) {
        if let Some(actor) = &*self.actor() {
            drop(actor.cast(ending));
        }
        self.feed.finished().await;
    }

    fn actor(&self) -> MutexGuard<'_, Option<ActorRef<Ending>>> {
        self.actor.lock()
    }
}

/// A command in progress. If it is dropped unfinished, as by a panic, its processes are killed.
pub struct Running {
    command: Arc<Command>,
    records: Arc<Records>,
    process: Process,
    timeout: Duration,
    finish: Option<oneshot::Sender<Outcome>>,
    ended: CancellationToken,
    recorder: JoinHandle<Outcome>,
    slot: Option<Reservation>,
    timer: Option<Timer>,
}

impl Running {
    pub fn new(
        command: Arc<Command>,
        records: Arc<Records>,
        Started { process, stdout, stderr }: Started,
        timeout: Duration,
        slot: Reservation,
    ) -> Self {
        let ((output, finish), ended) = (Output::new(stdout, stderr), CancellationToken::new());
        let (recorded, has_ended) = (command.clone(), ended.clone());
        let recorder = tokio::spawn(async move { recorded.feed.record(output, has_ended).await });
        Self {
            command,
            records,
            process,
            timeout,
            finish: Some(finish),
            ended,
            recorder,
            slot: Some(slot),
            timer: Some(Timer::start_on_host("run_command")),
        }
    }

    fn conclude(&mut self, outcome: Outcome) {
        // The slot is free before the client hears of the end.
        self.slot = None;
        if let Some(timer) = self.timer.take() {
            timer.finish(outcome.ending == Ending::Exit(0));
        }
        *self.command.actor() = None;
        self.ended.cancel();
        self.records.finish(&self.command, outcome);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.slot.is_some() {
            signal_group(&self.process, Signal::KILL);
            self.recorder.abort();
            self.conclude(Ending::Terminated.into());
        }
    }
}

/// Its one message is how the command ended, or is to end. The first wins.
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
        let (mut process, timeout) = (running.process.clone(), running.timeout);
        *running.command.actor() = Some(myself.clone());
        // Only now, so that whoever finds it can interrupt it.
        running.records.add(&running.command);
        tokio::spawn(async move {
            drop(myself.cast(tokio::select! {
                biased;
                exit = process.wait() => match exit {
                    Some(Exit::Code(code)) => Ending::Exit(code),
                    Some(Exit::Signal(signal)) => Ending::Signal(signal),
                    None => Ending::Terminated,
                },
                () = tokio::time::sleep(timeout), if !timeout.is_zero() => Ending::Stopped(StopReason::Timeout),
            }));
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
            Ending::Stopped(StopReason::Interrupted) => stop_job(&running.process, INTERRUPT_GRACE).await,
            Ending::Stopped(_) => stop_job(&running.process, Duration::ZERO).await,
            Ending::Terminated => stop_job(&running.process, SHUTDOWN_GRACE).await,
            _ if running.command.background => drop(signal_group(&running.process, Signal::KILL)),
            _ => {}
        }
        crate::host_writes::record_anywhere();
        drop(finish.send(ending.into()));
        running.ended.cancel();
        let outcome = (&mut running.recorder).await?;
        running.conclude(outcome);
        myself.stop(None);
        Ok(())
    }
}
