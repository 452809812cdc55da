//! The session's actor. Its state is private to this module, and no handler waits for anything.

mod end;

use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use execd_budget::Reservation;
use execd_network::Network;
use execd_shell::{Ending, Launcher, LeaseId, MainShell, ShellLease, StopReason};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::admission::{Admission, Gate, Waiter, Work};
use super::cancel::Cancel;
use super::checkpoints::Checkpoints;
use super::ending::Cause;
use super::finished::FinishedRuns;
use super::live::Live;
use super::message::Message;
use super::meter::Meter;
use super::mounts::SessionMounts;
use super::refresh::{self, Refreshed};
use super::run::Run;
use super::shared::Shared;
use super::terminal::ActivityGuard;
use super::{Inner, Session, Status, Summary};
use crate::error::Error;
use crate::host_writes;
use crate::pool::{ReadySandbox, SessionPlan};
use crate::store::{Manifest, SessionDirectory, Stored};

struct State {
    id: Uuid,
    shared: Arc<Shared>,
    manifest: Manifest,
    directory: Option<Arc<SessionDirectory>>,
    checkpoints: Checkpoints,
    /// Why some layers of a session that was found on disk could not be loaded.
    damage: Option<String>,
    /// `None` once the session has ended.
    live: Option<Live>,
    /// Set until the first attempt to write the manifest has ended. Work waits for that, so that nothing is
    /// written to a layer that a restart would not find.
    is_starting: bool,
    refreshing: bool,
    /// Present while the session may have processes besides its idle shell.
    host_write_follower: Option<AbortOnDropHandle<()>>,
    meter: Arc<Meter>,
    gate: Gate<Waiter>,
    running: Vec<Arc<Run>>,
    finished: FinishedRuns,
    /// How many terminals have a shell running here.
    terminals: usize,
    cancel: Cancel,
    /// When work last ended or, for an ended session, when it is to be removed.
    clock: Instant,
    summary: Summary,
    published: watch::Sender<Summary>,
}

/// Starts the actor of a new session.
pub async fn start(
    shared: Arc<Shared>,
    manifest: Manifest,
    plan: Arc<SessionPlan>,
    built: ReadySandbox,
    network: Option<Arc<Network>>,
    slot: Reservation,
) -> io::Result<Session> {
    let mounts = SessionMounts::new(built.layers, Some((built.launcher.executor(), &plan)));
    let mut state = State::new(built.id, shared, manifest, built.directory, mounts, plan.layer_max_bytes);
    if built.saved_state.is_some() {
        // A fork's shell has looked its directory up. Other overlays have read nothing yet.
        state.summary.fresh_generation = built.generation;
    }
    let main_shell = MainShell::new(built.shell, built.saved_state);
    state.live = Some(Live::new(built.launcher, plan.workspace(), main_shell, slot));
    state.is_starting = true;
    state.directory.iter().for_each(|directory| directory.claim());
    spawn(state, network).await
}

/// Starts an actor that serves the layers of a session whose sandbox is gone.
pub async fn start_retained(shared: Arc<Shared>, stored: Stored, reason: &str) -> io::Result<Session> {
    let Stored { id, manifest, directory, layers, damage } = stored;
    let left = manifest.retained_until.and_then(|until| until.duration_since(SystemTime::now()).ok());
    let mut state =
        State::new(id, shared, manifest, Some(directory), SessionMounts::new(layers, None), u64::MAX);
    state.damage = damage;
    state.mark_ended(Status::Destroyed, reason, left.unwrap_or_default());
    spawn(state, None).await
}

async fn spawn(state: State, network: Option<Arc<Network>>) -> io::Result<Session> {
    let id = state.id;
    let shared = state.shared.clone();
    let manifest = state.manifest.clone();
    let summary = state.published.subscribe();
    let meter = state.meter.clone();
    let after_panic = shared.clone();
    let actor = shared
        .supervisor
        .spawn(SessionActor, state, move || Session::recover_layers(after_panic, id))
        .await?;
    let session = Session(Arc::new(Inner {
        id,
        manifest,
        shared,
        actor,
        summary,
        meter,
        network,
        paused: false.into(),
    }));
    session.0.shared.registry.insert(id, session.clone());
    Ok(session)
}

struct SessionActor;

impl Actor for SessionActor {
    type Msg = Message;
    type State = State;
    type Arguments = State;

    async fn pre_start(&self, _: ActorRef<Message>, mut state: State) -> Result<State, ActorProcessingErr> {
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
            Message::Leave => state.leave(),
            Message::WaiterLeft => {}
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
            Message::Claimed => state.finish_start(&myself),
            Message::Recorded(written) => {
                state.is_starting = false;
                if let Err(error) = written {
                    tracing::warn!(id = %state.id, %error, "the session is not recorded yet; trying again");
                }
            }
            Message::RunStopping(lease) => state.mark_saving(lease),
            Message::RunEnded { id, lease, was_admitted } => {
                state.mark_saving(lease);
                state.finish_run(id);
                if was_admitted {
                    state.leave();
                }
            }
            Message::ShellReturned(shell) => {
                if let Some(live) = &mut state.live {
                    live.main_shell.take_back(shell);
                }
            }
            Message::FindRun(id, reply) => {
                let _ = reply.send(state.find_run(id));
            }
            Message::SetMounts(mounts, launcher, reply) => {
                state.set_mounts(mounts, launcher, &myself);
                let _ = reply.send(Ok(()));
            }
            Message::UseCheckpoints(operation) => {
                // A dead session keeps its checkpoints, for forks.
                let ended = (state.summary.status == Status::Destroyed).then(|| state.summary.ended_error());
                operation(ended.map_or(Ok(&mut state.checkpoints), Err));
                state.note_layer_change();
            }
            Message::AddTerminal(reply) => {
                let _ = reply.send(state.add_terminal(&myself));
            }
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
        // After every message, since the work ahead of a preemptive waiter may only just have been admitted.
        if state.gate.has_preemptive_waiter() {
            state.interrupt_all();
        }
        state.publish();
        Ok(())
    }
}

impl State {
    fn new(
        id: Uuid,
        shared: Arc<Shared>,
        manifest: Manifest,
        directory: Option<SessionDirectory>,
        mounts: SessionMounts,
        max_bytes: u64,
    ) -> Self {
        let summary = Summary {
            status: Status::Active,
            ended_by: None,
            last_run_at: manifest.created_at,
            expires: None,
            working: false,
            activity: 0,
            restarts: 0,
            fresh_generation: host_writes::generation(),
            lower_bytes: Checkpoints::default().bytes_with(&mounts),
            mounts: Arc::new(mounts),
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
            is_starting: false,
            refreshing: false,
            host_write_follower: None,
            meter: Arc::new(Meter::new(published.subscribe(), max_bytes)),
            gate: Gate::new(),
            running: Vec::new(),
            finished: FinishedRuns::default(),
            terminals: 0,
            cancel: Cancel::default(),
            clock: Instant::now(),
            published,
            summary,
        }
    }

    fn publish(&mut self) {
        let idle_timeout = self.manifest.spec.idle_timeout;
        self.summary.working = self.gate.is_in_use() || !self.running.is_empty() || self.terminals > 0;
        self.summary.expires = match self.summary.status {
            _ if self.summary.working => None,
            Status::Active => (!idle_timeout.is_zero()).then(|| self.clock + idle_timeout),
            _ => Some(self.clock),
        };
        let previous = self.published.send_replace(self.summary.clone());
        self.shared.registry.note_expiry(self.summary.expires);
        if previous.activity != self.summary.activity {
            self.shared.registry.note_change(self.id);
        }
    }

    /// The part of a session's start that its client need not wait for.
    fn finish_start(&mut self, myself: &ActorRef<Message>) {
        if let Some(live) = &mut self.live {
            if live.main_shell.is_starting() {
                let lease = live.lend(myself);
                live.main_shell.mark_saving(lease.id());
                tokio::spawn(lease.save_and_give_back());
            }
            live.watch_for_death(myself.clone());
        }
        match self.directory.clone().filter(|directory| !directory.is_recorded()) {
            Some(directory) => {
                let myself = myself.clone();
                directory.record_in_background(self.manifest.clone(), move |written| {
                    let _ = myself.cast(Message::Recorded(written));
                });
            }
            None => self.is_starting = false,
        }
    }

    fn note_activity(&mut self) {
        self.summary.activity += 1;
        if self.live.is_some() {
            self.clock = Instant::now();
        }
    }

    /// Follows any change to the checkpoints, the mounts or the sandbox.
    fn note_layer_change(&mut self) {
        self.checkpoints.follow_sandbox(self.live.as_ref().map(Live::sandbox));
        self.summary.lower_bytes = self.checkpoints.bytes_with(&self.summary.mounts);
    }

    fn set_mounts(
        &mut self,
        mounts: SessionMounts,
        launcher: Option<Arc<Launcher>>,
        myself: &ActorRef<Message>,
    ) {
        if let Some((live, launcher)) = self.live.as_mut().zip(launcher) {
            let plan = mounts.plan.as_ref().expect("a new sandbox has its plan");
            live.replace_sandbox(launcher, plan.workspace(), myself.clone());
        }
        self.summary.mounts = Arc::new(mounts);
        self.note_layer_change();
        self.publish();
    }

    fn add_terminal(&mut self, myself: &ActorRef<Message>) -> Result<ActivityGuard, Error> {
        let launcher = self.live.as_ref().ok_or_else(|| self.summary.ended_error())?.launcher().clone();
        self.terminals += 1;
        Ok(ActivityGuard::new(myself.clone(), launcher))
    }
}

/// Admission, and the refresh that may have to come before it.
impl State {
    /// Admits waiters in their order of arrival, until one must wait. `refreshed` is a refresh that has
    /// only just ended. It serves the waiters that arrived before it began, even if the session is still stale.
    fn admit_waiters(&mut self, myself: &ActorRef<Message>, mut refreshed: Option<Refreshed>) {
        while !self.is_admission_paused() {
            let Some(next) = self.gate.peek(|waiter| waiter.reply.is_closed()) else { return };
            // A reset or a rollback mounts new overlays, so it needs no refresh, and ignores a failed one.
            let is_preemptive = matches!(next.work, Work::Preemptive);
            let was_refreshed = refreshed.as_ref().is_some_and(|done| next.generation <= done.generation);
            if !is_preemptive && !was_refreshed && self.refresh_if_stale(myself) {
                return;
            }
            let Some(Waiter { work, reply, .. }) = self.gate.admit() else { return };
            // A failed refresh is reported to one waiter. The next starts another.
            let failure =
                refreshed.take_if(|done| done.is_complete.is_err()).and_then(|done| done.is_complete.err());
            let answer = match failure {
                Some(error) if self.live.is_some() && !is_preemptive => {
                    self.gate.leave();
                    Err(error.into())
                }
                _ => self.admit(work, myself),
            };
            let _ = reply.send(answer);
        }
    }

    fn is_admission_paused(&self) -> bool {
        self.is_starting
            || self.live.as_ref().is_some_and(|live| self.refreshing || live.main_shell.is_saving())
    }

    /// Starts a refresh if the overlays are stale, and returns whether it did.
    fn refresh_if_stale(&mut self, myself: &ActorRef<Message>) -> bool {
        // Read first, so that a write during the check is not taken as seen.
        let generation = host_writes::generation();
        let mounts = &self.summary.mounts;
        let Some(live) = self.live.as_mut().filter(|_| mounts.is_stale(self.summary.fresh_generation)) else {
            self.summary.fresh_generation = generation;
            return false;
        };
        let is_alone = !self.gate.has_admitted();
        tokio::spawn(refresh::before_work(myself.clone(), mounts.clone(), live.lend(myself), is_alone));
        self.refreshing = true;
        true
    }

    /// Waits for the next host write. Before that, it refreshes if a write since `unseen_after` concerns the session.
    fn follow_host_writes(&mut self, myself: &ActorRef<Message>, unseen_after: u64) {
        let generation = host_writes::generation();
        let mounts = &self.summary.mounts;
        let is_stale = mounts.is_stale(unseen_after);
        let stale = mounts.sandbox.upgrade().filter(|_| is_stale);
        self.host_write_follower = (self.live.is_some() && mounts.host_overlays().next().is_some())
            .then(|| refresh::follow_host_writes(myself.clone(), stale, generation));
    }

    /// For work that the gate has let in. If that is refused after all, its dropped admission sends `Leave`.
    fn admit(&mut self, work: Work, myself: &ActorRef<Message>) -> Result<Admission, Error> {
        self.note_activity();
        if self.host_write_follower.is_none() {
            self.follow_host_writes(myself, self.summary.fresh_generation);
        }
        let mut admission = Admission {
            actor: Some(myself.clone()),
            mounts: self.summary.mounts.clone(),
            _directory: self.directory.clone(),
            damage: self.damage.clone(),
            sandbox: self.live.as_ref().map(|live| live.sandbox().clone()),
            lease: None,
            cancel: self.cancel.clone(),
        };
        admission.lease = self.lend_for(work, myself)?;
        Ok(admission)
    }

    /// The shell that `work` comes with, if any. A run counts as running from here on.
    fn lend_for(&mut self, work: Work, myself: &ActorRef<Message>) -> Result<Option<ShellLease>, Error> {
        let limit = self.shared.settings.get().max_runs_per_session;
        match (work, &mut self.live) {
            (Work::Shared, _) | (Work::Exclusive, None) => Ok(None),
            (Work::Exclusive, Some(live)) => Ok(Some(live.lend(myself))),
            (Work::Run(_) | Work::Preemptive, None) => Err(self.summary.ended_error()),
            (Work::Preemptive, Some(live)) => {
                let lease = live.lend(myself);
                // Background runs hold no admission, so they may still be running.
                self.interrupt_all();
                self.summary.restarts += 1;
                Ok(Some(lease))
            }
            (Work::Run(_), _) if self.running.len() >= limit => Err(Error::TooMany(format!(
                "max_runs_per_session ({limit}) is reached; wait for a run or stop one"
            ))),
            (Work::Run(run), Some(live)) => {
                let lease = if run.is_background() { live.lend_spare(myself) } else { live.lend(myself) };
                self.summary.last_run_at = SystemTime::now();
                self.running.push(run);
                Ok(Some(lease))
            }
        }
    }

    fn leave(&mut self) {
        self.gate.leave();
        self.note_activity();
    }
}

/// Runs.
impl State {
    fn mark_saving(&mut self, lease: LeaseId) {
        if let Some(live) = &mut self.live {
            live.main_shell.mark_saving(lease);
        }
    }

    fn finish_run(&mut self, id: Uuid) {
        let Some(run) = self.running.extract_if(.., |run| run.id == id).next() else { return };
        self.summary.last_run_at = SystemTime::now();
        self.note_activity();
        self.finished.add(run);
    }

    fn find_run(&self, id: Uuid) -> Result<Arc<Run>, Error> {
        let run = self.running.iter().find(|run| run.id == id).cloned().or_else(|| self.finished.get(id));
        run.ok_or_else(|| Error::NotFound(format!("the session has no run {id}")))
    }

    fn stop_runs(&self, ending: &Ending) {
        self.running.iter().for_each(|run| run.request_stop(ending.clone()));
    }

    /// Stops the runs and transfers that are in the way of a reset or a rollback.
    fn interrupt_all(&mut self) {
        self.stop_runs(&Ending::Stopped(StopReason::Interrupted));
        self.cancel.cancel_and_reset("the session is being reset or rolled back");
    }
}

/// Transfers must also give up after a panic.
impl Drop for State {
    fn drop(&mut self) {
        self.cancel.cancel_and_reset("the session's actor has stopped");
    }
}
