//! A shell session on the host. Its actor lends out the shell; the runs work in tasks.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use execd_budget::{Counter, Reservation, check_queue};
use execd_shell::{
    Ending, HostShellExecutor, Launcher, LeaseEnd, LeaseId, MainShell, Output, ReturnedShell, Script,
    ShellLease, StopReason, StopSignal, env,
};
use execd_sys::process::host::Environment;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::CommandServices;
use super::shell_run::run_to_end;
use crate::ask::ask;
use crate::error::Error;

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
    ShellReturned(ReturnedShell<HostShellExecutor>),
    Delete,
}

/// What the session's handles, its actor and its runs share.
struct SessionInfo {
    id: Uuid,
    shared: Arc<CommandServices>,
    directory: Arc<Path>,
    env: Environment,
    /// Stops every run when the session is deleted.
    stop: StopSignal,
    /// Cancelled once its processes are gone.
    deleted: CancellationToken,
}

impl SessionInfo {
    async fn new_launcher(self: &Arc<Self>) -> Result<Arc<Launcher<HostShellExecutor>>, Error> {
        let info = self.clone();
        let executor =
            spawn_blocking(move || HostShellExecutor::create(&info.shared.spill_directory)).await??;
        Ok(Arc::new(Launcher::new(
            executor,
            self.shared.shell.clone(),
            self.env.clone().into_iter().collect(),
        )))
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
        directory: PathBuf,
        env: Environment,
        slot: Reservation,
    ) -> Result<Self, Error> {
        let id = Uuid::new_v4();
        let info = Arc::new(SessionInfo {
            id,
            shared: shared.clone(),
            directory: directory.into(),
            env,
            stop: StopSignal::default(),
            deleted: CancellationToken::new(),
        });
        let launcher = info.new_launcher().await?;
        let mut shell = launcher.resume(&info.directory, None, false).await?;
        let saved_state = shell.settle().await;
        let state = State {
            info: info.clone(),
            launchers: vec![launcher],
            main_shell: MainShell::new(shell, saved_state),
            waiting: VecDeque::new(),
            run_slots: Counter::default(),
            runs: TaskTracker::new(),
        };
        let session = Self { info, actor: shared.supervisor.spawn(ShellActor, state, async || {}).await? };
        shared.sessions.insert(id, session.clone(), Some(slot));
        Ok(session)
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
    /// The last is in use. There are more if a directory was removed from under the session.
    launchers: Vec<Arc<Launcher<HostShellExecutor>>>,
    main_shell: MainShell<HostShellExecutor>,
    waiting: VecDeque<(Box<ShellRun>, RunReply)>,
    run_slots: Counter,
    runs: TaskTracker,
}

impl State {
    /// A shell for a run, and the run's slots.
    async fn lend(
        &mut self,
        myself: ActorRef<Message>,
    ) -> Result<(ShellLease<HostShellExecutor>, [Reservation; 2]), Error> {
        let settings = self.info.shared.settings.get();
        let limit = settings.max_runs_per_session;
        let among_all = execd_budget::RUNS.try_reserve(1)?;
        let slot = self.run_slots.take(limit).ok_or_else(|| {
            Error::TooMany(format!("max_runs_per_session ({limit}) is reached; wait for a run to end"))
        })?;
        let intact = self.launchers.last().filter(|launcher| launcher.executor().is_intact()).cloned();
        let launcher = match intact.clone() {
            Some(launcher) => launcher,
            None => {
                self.info.new_launcher().await.inspect(|launcher| self.launchers.push(launcher.clone()))?
            }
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
        Ok((lease, [slot, among_all]))
    }
}

/// The clean-up is here so that it also follows a panic.
impl Drop for State {
    fn drop(&mut self) {
        let entry = self.info.shared.sessions.remove(&self.info.id);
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
                // The entry's reservation must be released before the delete is answered.
                drop(entry);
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
                Ok((lease, slots)) => {
                    let actor = myself.clone();
                    let info = state.info.clone();
                    state.runs.spawn(async move {
                        run_to_end(actor, lease, slots, *run, started, &info.stop).await
                    });
                }
                Err(error) => {
                    let _ = started.send(Err(error));
                }
            }
        }
        Ok(())
    }
}
