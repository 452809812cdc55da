//! Commands and shell sessions that run on the host, with no isolation.

mod actor;
mod output;
mod records;
mod request;
mod shell_run;
mod shell_session;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use execd_bwrap::Root;
use execd_conf::LiveSettings;
pub use execd_shell::log::FollowError;
use execd_shell::{Ending, HostShellExecutor, env};
use execd_sys::process::{Executor, HostExecutor};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use uuid::Uuid;

pub use self::actor::Command;
use self::actor::{CommandActor, Running};
pub use self::output::{Offsets, OutputReader};
use self::records::{Expiry, Records};
pub use self::request::{CommandRequest, Invocation};
pub use self::shell_session::ShellRun;
use self::shell_session::ShellSession;
use crate::error::Error;
use crate::periodic::Periodic;
use crate::registry::Registry;
use crate::supervisor::Supervisor;

/// What all commands and shell sessions use.
struct CommandServices {
    settings: LiveSettings,
    supervisor: Supervisor,
    executor: Arc<dyn Executor>,
    shell: PathBuf,
    envs_file: PathBuf,
    spill_directory: PathBuf,
    records: Arc<Records>,
    sessions: Registry<ShellSession>,
}

/// The entry point to commands and shell sessions.
pub struct Commands {
    shared: Arc<CommandServices>,
}

impl Commands {
    /// Long logs go to a nameless file in `spill_directory`.
    pub async fn start(
        live: LiveSettings,
        supervisor: Supervisor,
        spill_directory: PathBuf,
    ) -> io::Result<Self> {
        let settings = live.get();
        let chosen = settings.shell.clone();
        let fallback = spill_directory.clone();
        let shell = spawn_blocking(move || {
            HostShellExecutor::remove_abandoned(&fallback);
            Root::Host.find_shell(chosen.as_deref())
        });
        let envs_file = settings.envs_file.clone().unwrap_or_else(|| settings.upper_root.join("envs"));
        let records = Arc::new(Records::new(settings.command_retention.0));
        Periodic::start(&supervisor, Expiry(records.clone())).await;
        let shared = CommandServices {
            settings: live,
            supervisor,
            executor: Arc::new(HostExecutor),
            shell: shell.await?,
            envs_file: std::path::absolute(envs_file)?,
            spill_directory,
            records,
            sessions: Registry::default(),
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Starts a command. The reader has all of its output, and sets its pace until it is dropped.
    pub async fn run(&self, request: CommandRequest) -> Result<(Arc<Command>, OutputReader), Error> {
        let slot = execd_budget::COMMANDS.try_reserve(1)?;
        let content = request.content();
        let CommandRequest { background, timeout, .. } = request;
        let started_at = SystemTime::now();
        let shared = self.shared.clone();
        let for_start = self.shared.clone();
        let body_charge = execd_budget::BodyCharge::current();
        let starting = spawn_blocking(move || {
            let _body_charge = body_charge;
            request.spawn(&*for_start.executor, &for_start.shell, &for_start.envs_file)
        });
        // In a task, so that a client who leaves cannot leave a process without its actor.
        let adopt = async move {
            let started = starting.await??;
            let command = Arc::new(Command {
                id: Uuid::new_v4(),
                content,
                background,
                started_at,
                start_failure: started.as_ref().err().map(ToString::to_string),
                recording: output::new_recording(&shared.spill_directory),
                actor: Mutex::default(),
            });
            let reader = command.follow([0; 2]).expect("a new recording has lost nothing");
            match started {
                Ok(started) => {
                    let running = Running::new(
                        command.clone(),
                        shared.records.clone(),
                        shared.executor.clone(),
                        started,
                        timeout,
                        slot,
                    );
                    shared.supervisor.spawn(CommandActor, running, async || {}).await?;
                }
                Err(_) => {
                    shared.records.add(&command);
                    shared.records.finish(&command, Ending::Terminated.into());
                }
            }
            Ok((command, reader))
        };
        tokio::spawn(adopt).await?
    }

    pub fn command(&self, id: &str) -> Option<Arc<Command>> {
        self.shared.records.by_id.find(id)
    }

    /// Newest first.
    pub fn list(&self) -> Vec<Arc<Command>> {
        let mut commands = self.shared.records.by_id.list();
        commands.sort_unstable_by_key(|command| std::cmp::Reverse(command.started_at));
        commands
    }

    /// Makes `cwd` if it is missing.
    pub async fn create_session(&self, cwd: Option<String>) -> Result<ShellSession, Error> {
        let slot = execd_budget::SHELL_SESSIONS.try_reserve(1)?;
        let shared = self.shared.clone();
        let prepare = move || {
            let env = env::load(&shared.envs_file);
            let directory = match cwd {
                Some(cwd) => make_directory(&env::expand_directory(&cwd, &env)?)?,
                None => std::env::current_dir().unwrap_or_else(|_| "/".into()),
            };
            Ok::<_, Error>(ShellSession::start(shared, directory, env, slot))
        };
        tokio::spawn(spawn_blocking(prepare).await??).await?
    }

    pub fn session(&self, id: &str) -> Option<ShellSession> {
        self.shared.sessions.find(id)
    }

    /// Ends every running command and every session.
    pub async fn shut_down(&self) {
        let mut endings = JoinSet::new();
        for command in self.list().into_iter().filter(|command| command.outcome().is_none()) {
            endings.spawn(async move { command.end(Ending::Terminated).await });
        }
        for session in self.shared.sessions.list() {
            endings.spawn(async move { session.delete().await });
        }
        endings.join_all().await;
    }
}

fn make_directory(path: &Path) -> Result<PathBuf, Error> {
    let path = std::path::absolute(Path::new(".").join(path))?;
    let can_enter = || Ok(rustix::fs::access(&path, rustix::fs::Access::EXEC_OK)?);
    match std::fs::create_dir_all(&path).and_then(|()| can_enter()) {
        Ok(()) => Ok(path),
        Err(error) => Err(Error::Invalid(format!("cannot make or enter cwd {path:?}: {error}"))),
    }
}
