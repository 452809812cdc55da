//! The session actor's state and mailbox. No handler waits for anything.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::admission::{Admission, Gate, Lease, Work};
use super::checkpoints::{self, Checkpoints};
use super::finished::FinishedRuns;
use super::live::{Live, Seat};
use super::terminal::Presence;
use super::{Cause, Footing, Run, Status, Summary};
use crate::sessions::Shared;
use crate::shell::{Launcher, Shell, Snapshot};
use crate::store::{Manifest, SessionDirectory};
use crate::{Ending, Error, StopReason};

pub type Reply<T> = RpcReplyPort<Result<T, Error>>;

pub enum Message {
    Admit(Work, Reply<Admission>),
    /// An admission was dropped.
    Leave,
    /// The manifest is written.
    Recorded(std::io::Result<()>),
    /// A waiter has given up.
    Review,
    /// The run on the session's own shell has ended, or is being stopped.
    ShellFinishing,
    RunEnded(Uuid),
    ShellBack(Option<Box<Shell>>, Option<Snapshot>),
    FindRun(Uuid, Reply<Arc<Run>>),
    /// Exclusive work has changed the layers and, with a launcher, the sandbox.
    Refoot(Footing, Option<Arc<Launcher>>, Reply<()>),
    UseCheckpoints(checkpoints::Errand),
    SeatTerminal(Reply<Presence>),
    /// A `Presence` was dropped.
    TerminalLeft,
    End(Cause, Reply<()>),
}

pub struct State {
    pub id: Uuid,
    pub shared: Arc<Shared>,
    pub manifest: Manifest,
    pub directory: Option<Arc<SessionDirectory>>,
    pub checkpoints: Checkpoints,
    pub damage: Option<String>,
    pub live: Option<Live>,
    recording: bool,
    gate: Gate<(Work, Reply<Admission>)>,
    pub running: Vec<Arc<Run>>,
    finished: FinishedRuns,
    /// How many terminals have a shell running here.
    pub terminals: usize,
    pub deleted: CancellationToken,
    /// When work last ended or, for an ended session, when it is to be removed.
    pub clock: Instant,
    pub summary: Summary,
    published: watch::Sender<Summary>,
}

impl State {
    pub fn new(
        id: Uuid,
        shared: Arc<Shared>,
        manifest: Manifest,
        directory: Option<SessionDirectory>,
        footing: Footing,
    ) -> Self {
        let summary = Summary {
            status: Status::Active,
            ended_by: None,
            last_run_at: manifest.created_at,
            expires: None,
            working: false,
            activity: 0,
            frozen_bytes: Checkpoints::default().bytes_with(&footing),
            footing: Arc::new(footing),
        };
        Self {
            id,
            shared,
            manifest,
            directory: directory.map(Arc::new),
            checkpoints: Checkpoints::default(),
            damage: None,
            live: None,
            recording: false,
            gate: Gate::new(),
            running: Vec::new(),
            finished: FinishedRuns::default(),
            terminals: 0,
            deleted: CancellationToken::new(),
            clock: Instant::now(),
            published: watch::Sender::new(summary.clone()),
            summary,
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Summary> {
        self.published.subscribe()
    }

    pub fn publish(&mut self) {
        let idle_timeout = self.manifest.spec.idle_timeout;
        self.summary.working = self.gate.is_in_use() || !self.running.is_empty() || self.terminals > 0;
        self.summary.expires = match self.summary.status {
            _ if self.summary.working => None,
            Status::Active => (!idle_timeout.is_zero()).then(|| self.clock + idle_timeout),
            _ => Some(self.clock),
        };
        self.published.send_replace(self.summary.clone());
    }

    pub fn ended(&self) -> Error {
        Error::Ended(self.summary.ended_by.as_deref().unwrap_or_default().into())
    }

    pub fn weigh_frozen(&mut self) {
        self.summary.frozen_bytes = self.checkpoints.bytes_with(&self.summary.footing);
    }

    fn refoot(&mut self, footing: Footing, launcher: Option<Arc<Launcher>>, myself: &ActorRef<Message>) {
        if let Some((live, launcher)) = self.live.as_mut().zip(launcher) {
            let old = std::mem::replace(&mut live.launcher, launcher);
            live.blueprint = footing.blueprint.clone().expect("a new sandbox has its blueprint");
            live.post_lookout(myself.clone());
            old.sandbox.kill();
        }
        self.summary.footing = Arc::new(footing);
        self.weigh_frozen();
        self.publish();
    }

    /// Stops all that is running for as long as urgent work waits.
    fn make_way(&mut self) {
        if self.gate.has_urgent_waiter() {
            self.interrupt_all();
        }
    }

    fn interrupt_all(&mut self) {
        self.running.iter().for_each(|run| run.demand(Ending::Stopped(StopReason::Interrupted)));
        std::mem::take(&mut self.deleted).cancel();
    }

    fn note_activity(&mut self) {
        self.summary.activity += 1;
        if self.live.is_some() {
            self.clock = Instant::now();
        }
    }

    fn admit_waiters(&mut self, myself: &ActorRef<Message>) {
        while !self.recording && !matches!(self.live, Some(Live { seat: Seat::Saving, .. })) {
            let Some((work, reply)) = self.gate.admit(|(_, reply)| reply.is_closed()) else { return };
            self.note_activity();
            let mut admission = Admission {
                actor: myself.clone(),
                footing: self.summary.footing.clone(),
                _directory: self.directory.clone(),
                damage: self.damage.clone(),
                sandbox: self.live.as_ref().map(|live| live.launcher.sandbox.clone()),
                lease: None,
                deleted: self.deleted.clone(),
            };
            drop(reply.send(self.equip(work, myself).map(|lease| {
                admission.lease = lease;
                admission
            })));
        }
    }

    fn equip(&mut self, work: Work, myself: &ActorRef<Message>) -> Result<Option<Lease>, Error> {
        let limit = self.shared.settings.get().max_runs_per_session;
        match (work, &mut self.live) {
            (Work::Shared, _) | (Work::Exclusive, None) => Ok(None),
            (Work::Exclusive, Some(live)) => Ok(Some(live.lend(myself, true))),
            (Work::Run(_) | Work::Urgent, None) => Err(self.ended()),
            (Work::Urgent, Some(live)) => {
                let lease = live.lend(myself, true);
                // Background runs hold no admission.
                self.interrupt_all();
                Ok(Some(lease))
            }
            (Work::Run(_), _) if self.running.len() >= limit => Err(Error::TooMany(format!(
                "max_runs_per_session ({limit}) is reached; wait for a run or stop one"
            ))),
            (Work::Run(run), Some(live)) => {
                let lease = live.lend(myself, !run.is_background());
                self.summary.last_run_at = SystemTime::now();
                self.running.push(run);
                Ok(Some(lease))
            }
        }
    }

    fn retire(&mut self, id: Uuid) {
        let Some(run) = self.running.extract_if(.., |run| run.id == id).next() else { return };
        self.summary.last_run_at = SystemTime::now();
        self.note_activity();
        self.finished.add(run);
    }
}

/// Transfers must also give up after a panic.
impl Drop for State {
    fn drop(&mut self) {
        self.deleted.cancel();
    }
}

pub struct SessionActor;

impl Actor for SessionActor {
    type Msg = Message;
    type State = State;
    type Arguments = State;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        mut state: State,
    ) -> Result<State, ActorProcessingErr> {
        if let Some(live) = &mut state.live {
            if matches!(&live.seat, Seat::Free(Some(shell)) if !shell.is_ready()) {
                tokio::spawn(live.lend(&myself, true).settle());
                live.seat = Seat::Saving;
            }
            if let Some(directory) = state.directory.clone() {
                // Work waits for this, so that nothing is written to a layer that a restart would not find.
                state.recording = true;
                directory.claim();
                let (manifest, myself) = (state.manifest.clone(), myself.clone());
                spawn_blocking(move || drop(myself.cast(Message::Recorded(directory.record(&manifest)))));
            }
            live.post_lookout(myself);
        }
        state.publish();
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Admit(work, reply) => state.gate.join(work, reply, &state.shared.settings.get()),
            Message::Leave => {
                state.gate.leave();
                state.note_activity();
            }
            Message::Review => {}
            Message::Recorded(written) => {
                state.recording = false;
                if let Err(error) = written {
                    tracing::warn!(id = %state.id, %error, "the session's layers will not survive a restart");
                }
            }
            Message::RunEnded(id) => state.retire(id),
            Message::ShellFinishing => {
                if let Some(Live { seat: seat @ Seat::Lent, .. }) = &mut state.live {
                    *seat = Seat::Saving;
                }
            }
            Message::ShellBack(shell, snapshot) => {
                if let Some(live) = &mut state.live {
                    (live.seat, live.snapshot) = (Seat::Free(shell), snapshot);
                }
            }
            Message::FindRun(id, reply) => {
                let run = state.running.iter().find(|run| run.id == id).or(state.finished.find(id)).cloned();
                drop(reply.send(run.ok_or_else(|| Error::NotFound(format!("the session has no run {id}")))));
            }
            Message::Refoot(footing, launcher, reply) => {
                state.refoot(footing, launcher, &myself);
                drop(reply.send(Ok(())));
            }
            Message::UseCheckpoints(work) => {
                let ended = state.live.is_none().then(|| state.ended());
                work(ended.map_or(Ok(&mut state.checkpoints), Err));
                state.weigh_frozen();
            }
            Message::SeatTerminal(reply) => drop(reply.send(state.seat_terminal(&myself))),
            Message::TerminalLeft => {
                state.terminals -= 1;
                state.note_activity();
            }
            // A commit may be filling the layer itself. The scan that follows it decides.
            Message::End(Cause::Quota, _) if state.gate.is_exclusive() => {}
            Message::End(cause, reply) => {
                if state.end(cause, reply) {
                    myself.stop(None);
                    return Ok(());
                }
            }
        }
        state.admit_waiters(&myself);
        state.make_way();
        state.publish();
        Ok(())
    }
}
