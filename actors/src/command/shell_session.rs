//! A shell session. Its actor lends out the shell; the runs work in tasks.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use execd_budget::{Counter, Reservation, check_queue};
use execd_shell::{
    Ending, HostSpool, Launcher, LeaseEnd, LeaseId, MainShell, Output, ReturnedShell, Script, ShellGroup,
    StopReason, StopSignal, env,
};
use execd_sys::process::host::Environment;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::CommandServices;
use super::shell_run::{Lent, run_to_end};
use crate::ask::ask;
use crate::error::Error;
use crate::scope::Scope;
use crate::session::Entered;

pub struct ShellRun {
    pub script: Script,
    /// As the client wrote it. It takes the place of the script's.
    pub cwd: Option<String>,
    /// Zero means none.
    pub timeout: Duration,
}

pub(super) type RunReply = RpcReplyPort<Result<Output, Error>>;

pub(super) enum Message {
    Run(Box<ShellRun>, RunReply),
    /// The run with this lease has ended, or is being stopped.
    RunEnding(LeaseId),
    ShellReturned(ReturnedShell<ShellGroup>),
    Delete,
}

/// What the session's handles, its actor and its runs share.
struct SessionInfo {
    id: Uuid,
    shared: Arc<CommandServices>,
    scope: Scope,
    directory: Arc<Path>,
    env: Environment,
    /// Stops every run when the session is deleted.
    stop: StopSignal,
    /// Cancelled once its processes are gone.
    deleted: CancellationToken,
}

impl SessionInfo {
    async fn new_launcher(self: &Arc<Self>, place: &Entered) -> Result<Arc<Launcher<ShellGroup>>, Error> {
        let env = self.env.clone().into_iter().collect();
        if let Some((_, activity)) = place.session() {
            return Ok(Arc::new(activity.launcher().for_group(env)));
        }
        let info = self.clone();
        let spool = spawn_blocking(move || HostSpool::create(&info.shared.spill_directory)).await??;
        Ok(Arc::new(Launcher::new(ShellGroup::on_host(spool), self.shared.host.shell.clone(), env)))
    }
}

#[derive(Clone)]
pub struct ShellSession {
    info: Arc<SessionInfo>,
    actor: ActorRef<Message>,
}

impl ShellSession {
    pub(super) async fn start(
        shared: Arc<CommandServices>,
        scope: Scope,
        place: &Entered,
        directory: PathBuf,
        env: Environment,
        slots: Vec<Reservation>,
    ) -> Result<Self, Error> {
        let id = Uuid::new_v4();
        let info = Arc::new(SessionInfo {
            id,
            shared: shared.clone(),
            scope,
            directory: directory.into(),
            env,
            stop: StopSignal::default(),
            deleted: CancellationToken::new(),
        });
        let launcher = info.new_launcher(place).await?;
        let mut shell = launcher.resume(&info.directory, None, false).await?;
        let saved_state = shell.settle().await;
        let state = State {
            info: info.clone(),
            launchers: vec![launcher],
            main_shell: MainShell::new(shell, saved_state),
            waiting: VecDeque::new(),
            run_slots: Counter::default(),
            runs: TaskTracker::new(),
            slots,
        };
        let session = Self { info, actor: shared.supervisor.spawn(ShellActor, state, async || {}).await? };
        shared.sessions.insert(id, session.clone(), None);
        if let Some(isolated) = session.info.scope.session().cloned() {
            let session = session.clone();
            tokio::spawn(async move {
                session.info.deleted.run_until_cancelled(isolated.ended()).await;
                session.delete().await;
            });
        }
        Ok(session)
    }

    pub(super) fn owner(&self) -> Option<Uuid> {
        self.info.scope.id()
    }

    pub fn id(&self) -> Uuid {
        self.info.id
    }

    /// Dropping the output before its end interrupts the run.
    pub async fn run(&self, mut run: ShellRun) -> Result<Output, Error> {
        if let Some(cwd) = run.cwd.take() {
            let mut known = self.info.env.clone();
            env::overlay(&mut known, &run.script.envs)?;
            run.script.cwd = Some(spawn_blocking(move || env::expand_directory(&cwd, &known)).await??);
        }
        run.script.check().map_err(Error::Invalid)?;
        let start = ask(&self.actor, |started| Message::Run(Box::new(run), started));
        start.await.unwrap_or_else(|_| Err(Error::no_session(self.id())))
    }

    /// Ends its runs, its shells and their background jobs, and waits for that.
    pub async fn delete(&self) {
        let _ = self.actor.cast(Message::Delete);
        self.info.deleted.cancelled().await;
    }
}

struct State {
    info: Arc<SessionInfo>,
    /// The last is in use. There are more if its spool was removed, or its sandbox replaced.
    launchers: Vec<Arc<Launcher<ShellGroup>>>,
    main_shell: MainShell<ShellGroup>,
    waiting: VecDeque<(Box<ShellRun>, RunReply)>,
    run_slots: Counter,
    runs: TaskTracker,
    /// They count it among the shell sessions.
    slots: Vec<Reservation>,
}

impl State {
    async fn lend(&mut self, myself: ActorRef<Message>) -> Result<Lent, Error> {
        let settings = self.info.shared.settings.get();
        let limit = settings.max_runs_per_session;
        let among_all = execd_budget::RUNS.try_reserve(1)?;
        let slot = self.run_slots.take(limit).ok_or_else(|| {
            Error::TooMany(format!("max_runs_per_session ({limit}) is reached; wait for a run to end"))
        })?;
        let (place, admission) = self.info.scope.enter().await?;
        let sandbox = place.session().map(|(_, activity)| activity.sandbox());
        let intact = self.launchers.last().filter(|launcher| launcher.executor().serves(sandbox)).cloned();
        if intact.is_none() && sandbox.is_some() {
            // Their shells went with the old sandbox.
            self.launchers.clear();
        }
        let launcher = match intact.clone() {
            Some(launcher) => launcher,
            None => self
                .info
                .new_launcher(&place)
                .await
                .inspect(|launcher| self.launchers.push(launcher.clone()))?,
        };
        let mut lease = self.main_shell.lend(launcher, self.info.directory.clone(), move |end| {
            let _ = myself.cast(match end {
                LeaseEnd::Returned(shell) => Message::ShellReturned(shell),
                LeaseEnd::Panicked => Message::Delete,
            });
        });
        if intact.is_none() {
            // Its job files and FIFOs were in the directory that is gone.
            lease.discard_shell();
        }
        Ok(Lent { lease, slots: [slot, among_all], place, admission })
    }
}

/// The clean-up is here so that it also follows a panic.
impl Drop for State {
    fn drop(&mut self) {
        self.info.shared.sessions.remove(&self.info.id);
        let slots = std::mem::take(&mut self.slots);
        self.info.stop.request(Ending::Stopped(StopReason::Interrupted));
        self.runs.close();
        let deleted = self.info.deleted.clone().drop_guard();
        let runs = self.runs.clone();
        let launchers = std::mem::take(&mut self.launchers);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                runs.wait().await;
                for launcher in launchers {
                    launcher.executor().clear().await;
                }
                // They must be free before the delete is answered.
                drop(slots);
                drop(deleted);
            });
        }
    }
}

struct ShellActor;

impl Actor for ShellActor {
    type Msg = Message;
    type State = State;
    type Arguments = State;

    async fn pre_start(&self, _: ActorRef<Message>, state: State) -> Result<Self::State, ActorProcessingErr> {
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Run(run, started) => {
                match check_queue(state.waiting.len(), &state.info.shared.settings.get()) {
                    Ok(()) => state.waiting.push_back((run, started)),
                    Err(full) => {
                        let _ = started.send(Err(full.into()));
                    }
                }
            }
            Message::RunEnding(lease) => state.main_shell.mark_saving(lease),
            Message::ShellReturned(shell) => state.main_shell.take_back(shell),
            Message::Delete => {
                myself.stop(None);
                return Ok(());
            }
        }
        while let Some((run, started)) = state.waiting.pop_front_if(|_| !state.main_shell.is_saving()) {
            match state.lend(myself.clone()).await {
                Ok(lent) => {
                    let actor = myself.clone();
                    let info = state.info.clone();
                    state.runs.spawn(async move { run_to_end(actor, lent, *run, started, &info.stop).await });
                }
                Err(error) => {
                    let _ = started.send(Err(error));
                }
            }
        }
        Ok(())
    }
}
