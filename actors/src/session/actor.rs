//! The session actor's state and mailbox. No handler waits for anything.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use execd_shell::{Ending, Launcher, Shell, Snapshot, StopReason};
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::admission::{Admission, Gate, Lease, Waiter, Work};
use super::checkpoints::{self, Checkpoints};
use super::ending::Cause;
use super::finished::FinishedRuns;
use super::live::{Live, Seat};
use super::meter::Meter;
use super::mounts::SessionMounts;
use super::refresh::{self, Refreshed};
use super::run::Run;
use super::shared::Shared;
use super::terminal::ActivityGuard;
use super::{Status, Summary};
use crate::error::Error;
use crate::host_writes;
use crate::store::{Manifest, SessionDirectory};

pub type Reply<T> = RpcReplyPort<Result<T, Error>>;

pub enum Message {
    Admit(Work, Reply<Admission>),
    /// An admission was dropped.
    Leave,
    /// The manifest is written.
    Recorded(std::io::Result<()>),
    Refreshed(Refreshed),
    /// The daemon has written on the host since this generation.
    HostWritten(u64),
    /// A waiter has given up.
    Review,
    /// The run on the session's own shell has ended, or is being stopped.
    ShellFinishing,
    RunEnded(Uuid),
    ShellBack(Option<Box<Shell>>, Option<Snapshot>),
    FindRun(Uuid, Reply<Arc<Run>>),
    /// Exclusive work has changed the layers and, with a launcher, the sandbox.
    SetMounts(SessionMounts, Option<Arc<Launcher>>, Reply<()>),
    UseCheckpoints(checkpoints::CheckpointOp),
    SeatTerminal(Reply<ActivityGuard>),
    /// A `ActivityGuard` was dropped.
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
    refreshing: bool,
    /// Present while the session may have processes besides its idle shell.
    host_write_follower: Option<AbortOnDropHandle<()>>,
    pub meter: Arc<Meter>,
    gate: Gate<Waiter>,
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
        footing: SessionMounts,
        max_bytes: u64,
    ) -> Self {
        let summary = Summary {
            status: Status::Active,
            ended_by: None,
            last_run_at: manifest.created_at,
            expires: None,
            working: false,
            activity: 0,
            fresh_generation: host_writes::generation(),
            frozen_bytes: Checkpoints::default().bytes_with(&footing),
            footing: Arc::new(footing),
        };
        let published = watch::Sender::new(summary.clone());
        Self {
            id,
            shared,
            manifest,
            directory: directory.map(Arc::new),
            checkpoints: Checkpoints::default(),
            damage: None,
            live: None,
            recording: false,
            refreshing: false,
            host_write_follower: None,
            meter: Arc::new(Meter::new(published.subscribe(), max_bytes)),
            gate: Gate::new(),
            running: Vec::new(),
            finished: FinishedRuns::default(),
            terminals: 0,
            deleted: CancellationToken::new(),
            clock: Instant::now(),
            published,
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

    fn set_mounts(
        &mut self,
        footing: SessionMounts,
        launcher: Option<Arc<Launcher>>,
        myself: &ActorRef<Message>,
    ) {
        if let Some((live, launcher)) = self.live.as_mut().zip(launcher) {
            let old = std::mem::replace(&mut live.launcher, launcher);
            live.plan = footing.plan.clone().expect("a new sandbox has its plan");
            live.watch_for_death(myself.clone());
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

    /// Starts a refresh if the overlays are stale, and returns whether it did.
    fn begin_refresh(&mut self, myself: &ActorRef<Message>) -> bool {
        let generation = host_writes::generation();
        let footing = self.summary.footing.clone();
        let Some(live) = self.live.as_mut().filter(|_| footing.is_stale(self.summary.fresh_generation))
        else {
            self.summary.fresh_generation = generation;
            return false;
        };
        let lease = live.lend(myself, true);
        let is_alone = !self.gate.has_admitted();
        let actor = myself.clone();
        tokio::spawn(async move { refresh::before_work(actor, &footing, lease, is_alone).await });
        self.refreshing = true;
        true
    }

    /// Waits for the next host write. Before that, it refreshes if a write since `unseen_after` concerns the session.
    fn follow_host_writes(&mut self, myself: &ActorRef<Message>, unseen_after: u64) {
        let generation = host_writes::generation();
        let footing = &self.summary.footing;
        let is_stale = footing.is_stale(unseen_after);
        let stale = footing.sandbox.upgrade().filter(|_| is_stale);
        self.host_write_follower = (self.live.is_some() && footing.overlays().next().is_some())
            .then(|| refresh::follow_host_writes(myself.clone(), stale, generation));
    }

    /// `refreshed` is a refresh that has only just ended.
    fn admit_waiters(&mut self, myself: &ActorRef<Message>, mut refreshed: Option<Refreshed>) {
        while !self.recording && !matches!(self.live, Some(Live { seat: Seat::Saving, .. })) {
            if self.refreshing && self.live.is_some() {
                return;
            }
            let Some(next) = self.gate.peek(|waiter| waiter.reply.is_closed()) else { return };
            // A reset or a rollback mounts new overlays.
            let is_served = matches!(next.work, Work::Urgent)
                || refreshed.as_ref().is_some_and(|refreshed| next.generation <= refreshed.generation);
            if !is_served && self.begin_refresh(myself) {
                return;
            }
            let Some(Waiter { work, reply, .. }) = self.gate.admit() else { return };
            let failed = refreshed.take_if(|refreshed| refreshed.is_complete.is_err());
            if let Some(Refreshed { is_complete: Err(error), .. }) = failed
                && self.live.is_some()
                && !matches!(work, Work::Urgent)
            {
                self.gate.leave();
                let _ = reply.send(Err(error.into()));
                continue;
            }
            self.note_activity();
            if self.host_write_follower.is_none() {
                self.follow_host_writes(myself, self.summary.fresh_generation);
            }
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
                let myself = myself.clone();
                directory.record_in_background(state.manifest.clone(), move |written| {
                    let _ = myself.cast(Message::Recorded(written));
                });
            }
            live.watch_for_death(myself);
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
        let mut refreshed = None;
        match message {
            Message::Admit(work, reply) => state.gate.join(work, reply, &state.shared.settings.get()),
            Message::Leave => {
                state.gate.leave();
                state.note_activity();
            }
            Message::Review => {}
            Message::Refreshed(outcome) => {
                state.refreshing = false;
                if matches!(outcome.is_complete, Ok(true)) {
                    state.summary.fresh_generation = outcome.generation;
                }
                refreshed = Some(outcome);
            }
            // An idle session catches up before its next work instead.
            Message::HostWritten(_) if state.meter.is_idle() => state.host_write_follower = None,
            Message::HostWritten(generation) => state.follow_host_writes(&myself, generation),
            Message::Recorded(written) => {
                state.recording = false;
                if let Err(error) = written {
                    tracing::warn!(id = %state.id, %error, "the session is not recorded yet; trying again");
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
                let run =
                    state.running.iter().find(|run| run.id == id).cloned().or_else(|| state.finished.get(id));
                drop(reply.send(run.ok_or_else(|| Error::NotFound(format!("the session has no run {id}")))));
            }
            Message::SetMounts(footing, launcher, reply) => {
                state.set_mounts(footing, launcher, &myself);
                drop(reply.send(Ok(())));
            }
            Message::UseCheckpoints(work) => {
                // A dead session keeps its checkpoints, for forks.
                let ended = (state.summary.status == Status::Destroyed).then(|| state.ended());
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
        state.admit_waiters(&myself, refreshed);
        state.make_way();
        state.publish();
        Ok(())
    }
}
