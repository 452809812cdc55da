//! A shell session on the host. Its actor lends out the shell; the runs work in tasks.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use execd_budget::{Counter, Reservation, check_queue};
use execd_shell::{HostExecutor, Launcher, Output, Script, Shell, Snapshot, env};
use execd_sys::process::host::Environment;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::Shared;
use super::shell_lease::Loan;
use crate::error::Error;

pub struct ShellRun {
    pub script: Script,
    /// As the client wrote it. It takes the place of the script's.
    pub cwd: Option<String>,
    /// Zero means none.
    pub timeout: Duration,
}

pub(super) type Started = oneshot::Sender<Result<Output, Error>>;

pub(super) enum Message {
    Run(Box<ShellRun>, Started),
    /// The session's own shell has finished its run, and is saving its state.
    Saving,
    ShellBack(Option<Box<Shell<HostExecutor>>>, Option<Snapshot>),
    Delete,
}

/// What is fixed when a session is created.
pub(super) struct Origin {
    id: Uuid,
    shared: Arc<Shared>,
    pub directory: PathBuf,
    env: Environment,
    pub deleting: CancellationToken,
    /// Cancelled once its processes are gone.
    deleted: CancellationToken,
}

impl Origin {
    async fn launcher(self: &Arc<Self>) -> Result<Arc<Launcher<HostExecutor>>, Error> {
        let origin = self.clone();
        let venue = spawn_blocking(move || HostExecutor::create(&origin.shared.spill_directory)).await??;
        Ok(Arc::new(Launcher::new(venue, self.shared.shell.clone(), self.env.clone().into_iter().collect())))
    }
}

#[derive(Clone)]
pub struct ShellSession {
    origin: Arc<Origin>,
    actor: ActorRef<Message>,
}

impl ShellSession {
    pub(super) async fn start(
        shared: Arc<Shared>,
        directory: PathBuf,
        env: Environment,
        slot: Reservation,
    ) -> Result<Self, Error> {
        let (id, (deleting, deleted)) = (Uuid::new_v4(), Default::default());
        let origin = Arc::new(Origin { id, shared: shared.clone(), directory, env, deleting, deleted });
        let launcher = origin.launcher().await?;
        let mut shell = launcher.resume(&origin.directory, None, false).await?;
        let state = State {
            origin: origin.clone(),
            launchers: vec![launcher],
            snapshot: shell.settle().await,
            seat: Seat::Free(Some(Box::new(shell))),
            waiting: VecDeque::new(),
            run_slots: Counter::default(),
            runs: TaskTracker::new(),
            slot: Some(slot),
        };
        let session = Self { origin, actor: shared.supervisor.spawn(ShellActor, state, async || {}).await? };
        shared.sessions.insert(id, session.clone());
        Ok(session)
    }

    pub fn id(&self) -> Uuid {
        self.origin.id
    }

    /// Dropping the output before its end interrupts the run.
    pub async fn run(&self, mut run: ShellRun) -> Result<Output, Error> {
        if let Some(cwd) = run.cwd.take() {
            let mut known = self.origin.env.clone();
            env::overlay(&mut known, &run.script.envs)?;
            run.script.cwd = Some(spawn_blocking(move || env::expand_directory(&cwd, &known)).await??);
        }
        run.script.check().map_err(Error::Invalid)?;
        let (started, start) = oneshot::channel();
        drop(self.actor.cast(Message::Run(Box::new(run), started)));
        start.await.unwrap_or_else(|_| Err(Error::no_session(self.id())))
    }

    /// Ends its runs, its shells and their background jobs, and waits for that.
    pub async fn delete(&self) {
        drop(self.actor.cast(Message::Delete));
        self.origin.deleted.cancelled().await;
    }
}

/// Where the session's own shell is.
enum Seat {
    /// `None` if it has ended. The next run starts another.
    Free(Option<Box<Shell<HostExecutor>>>),
    Lent,
    /// Runs wait now, so that they see the state that the last one left.
    Saving,
}

struct State {
    origin: Arc<Origin>,
    /// The last is in use. There are more if a directory was removed from under the session.
    launchers: Vec<Arc<Launcher<HostExecutor>>>,
    seat: Seat,
    snapshot: Option<Snapshot>,
    waiting: VecDeque<(Box<ShellRun>, Started)>,
    run_slots: Counter,
    runs: TaskTracker,
    slot: Option<Reservation>,
}

impl State {
    async fn lend(&mut self, myself: &ActorRef<Message>) -> Result<Loan, Error> {
        let settings = self.origin.shared.settings.get();
        let (limit, among_all) = (settings.max_runs_per_session, execd_budget::RUNS.try_reserve(1)?);
        let slot = self.run_slots.take(limit).ok_or_else(|| {
            Error::TooMany(format!("max_runs_per_session ({limit}) is reached; wait for a run to end"))
        })?;
        let intact = self.launchers.last().filter(|launcher| launcher.sandbox.is_intact()).cloned();
        let launcher = match intact.clone() {
            Some(launcher) => launcher,
            None => self.origin.launcher().await.inspect(|launcher| self.launchers.push(launcher.clone()))?,
        };
        let (is_own, shell) = match std::mem::replace(&mut self.seat, Seat::Lent) {
            Seat::Free(shell) => (true, shell.filter(|_| intact.is_some()).map(|shell| *shell)),
            _ => (false, None),
        };
        let (origin, snapshot) = (self.origin.clone(), self.snapshot.clone());
        Ok(Loan {
            origin,
            actor: myself.clone(),
            is_own,
            launcher,
            shell,
            snapshot,
            slots: Some([slot, among_all]),
        })
    }
}

/// The clean-up is here so that it also follows a panic.
impl Drop for State {
    fn drop(&mut self) {
        self.origin.shared.sessions.remove(&self.origin.id);
        self.origin.deleting.cancel();
        self.runs.close();
        let deleted = self.origin.deleted.clone().drop_guard();
        let (runs, launchers, slot) =
            (self.runs.clone(), std::mem::take(&mut self.launchers), self.slot.take());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                runs.wait().await;
                for launcher in launchers {
                    launcher.sandbox.clear().await;
                }
                drop((slot, deleted));
            });
        }
    }
}

struct ShellActor;

impl Actor for ShellActor {
    type Msg = Message;
    /// `None` after a delete: a stopped actor's state would be dropped only some time later.
    type State = Option<State>;
    type Arguments = State;

    async fn pre_start(&self, _: ActorRef<Message>, state: State) -> Result<Self::State, ActorProcessingErr> {
        Ok(Some(state))
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        live: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let Some(state) = live else { return Ok(()) };
        match message {
            Message::Run(run, started) => {
                match check_queue(state.waiting.len(), &state.origin.shared.settings.get()) {
                    Ok(()) => state.waiting.push_back((run, started)),
                    Err(full) => drop(started.send(Err(full.into()))),
                }
            }
            Message::Saving => state.seat = Seat::Saving,
            Message::ShellBack(shell, snapshot) => {
                (state.seat, state.snapshot) = (Seat::Free(shell), snapshot)
            }
            Message::Delete => {
                *live = None;
                myself.stop(None);
                return Ok(());
            }
        }
        while let Some((run, started)) = state.waiting.pop_front_if(|_| !matches!(state.seat, Seat::Saving)) {
            match state.lend(&myself).await {
                Ok(loan) => drop(state.runs.spawn(loan.run_to_end(*run, started))),
                Err(error) => drop(started.send(Err(error))),
            }
        }
        Ok(())
    }
}
