//! Commands and shell sessions that run in a `Scope`: on the host, or in a sandbox.

mod actor;
mod defaults;
mod failure;
mod output;
mod records;
mod request;
mod shell_run;
mod shell_session;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use execd_bwrap::Root;
use execd_conf::LiveSettings;
pub use execd_shell::log::FollowError;
use execd_shell::{Ending, HostSpool};
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use uuid::Uuid;

pub use self::actor::Command;
use self::actor::{CommandActor, Running};
use self::defaults::{Defaults, HostDefaults};
pub use self::output::{Offsets, OutputReader};
use self::records::{Expiry, Records};
pub use self::request::{CommandRequest, Invocation};
pub use self::shell_session::ShellRun;
use self::shell_session::ShellSession;
use crate::error::Error;
use crate::periodic::Periodic;
use crate::registry::Registry;
use crate::scope::Scope;
use crate::supervisor::Supervisor;

/// What all commands and shell sessions use.
struct CommandServices {
    settings: LiveSettings,
    supervisor: Supervisor,
    host: HostDefaults,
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
            HostSpool::remove_abandoned(&fallback);
            Root::Host.find_shell(chosen.as_deref())
        });
        let envs_file = settings.envs_file.clone().unwrap_or_else(|| settings.upper_root.join("envs"));
        let records = Arc::new(Records::new(settings.command_retention.0));
        Periodic::start(&supervisor, Expiry(records.clone())).await;
        let shared = CommandServices {
            settings: live,
            supervisor,
            host: HostDefaults { shell: shell.await?, envs_file: std::path::absolute(envs_file)? },
            spill_directory,
            records,
            sessions: Registry::default(),
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Starts a command. The reader has all of its output, and sets its pace until it is dropped.
    pub async fn run(
        &self,
        scope: &Scope,
        request: CommandRequest,
    ) -> Result<(Arc<Command>, OutputReader), Error> {
        let slots = scope.reserve_command(&self.shared.settings.get())?;
        let (place, admission) = scope.enter().await?;
        let owner = scope.id();
        let content = request.content();
        let CommandRequest { background, timeout, .. } = request;
        let started_at = SystemTime::now();
        let shared = self.shared.clone();
        let for_start = self.shared.clone();
        let body_charge = execd_budget::BodyCharge::current();
        let starting = spawn_blocking(move || {
            let _held = (body_charge, admission);
            request.spawn(&place, &for_start.host).map(|started| (started, place))
        });
        // In a task, so that a client who leaves cannot leave a process without its actor.
        let adopt = async move {
            let (started, place) = starting.await??;
            let command = Arc::new(Command {
                id: Uuid::new_v4(),
                owner,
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
                    let running =
                        Running::new(command.clone(), shared.records.clone(), place, started, timeout, slots);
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

    pub fn command(&self, scope: &Scope, id: &str) -> Option<Arc<Command>> {
        self.shared.records.by_id.find(id).filter(|command| command.owner == scope.id())
    }

    /// Newest first.
    pub fn list(&self, scope: &Scope) -> Vec<Arc<Command>> {
        let mut commands = self.shared.records.by_id.list();
        commands.retain(|command| command.owner == scope.id());
        commands.sort_unstable_by_key(|command| std::cmp::Reverse(command.started_at));
        commands
    }

    /// For a sandbox that is gone.
    pub(crate) fn forget(&self, owner: Uuid) {
        self.shared.records.forget(Some(owner));
    }

    /// Makes `cwd` if it is missing.
    pub async fn create_session(&self, scope: &Scope, cwd: Option<String>) -> Result<ShellSession, Error> {
        let slots = scope.reserve_shell_session(&self.shared.settings.get())?;
        let (place, admission) = scope.enter().await?;
        let shared = self.shared.clone();
        let is_chosen = cwd.is_some();
        let prepare = move || {
            let defaults = Defaults::find(&place, &shared.host, None)?;
            let directory = match (cwd, &defaults.directory) {
                (Some(cwd), _) => defaults.resolve(&cwd)?,
                (None, Some(directory)) => directory.clone(),
                (None, None) => std::env::current_dir().unwrap_or_else(|_| "/".into()),
            };
            Ok::<_, Error>((place, directory, defaults.env))
        };
        let (place, directory, env) = spawn_blocking(prepare).await??;
        if is_chosen {
            place.make_directory(&directory).await?;
        }
        let (shared, scope) = (self.shared.clone(), scope.clone());
        // In a task, so that a client who leaves cannot leave a shell without its actor.
        tokio::spawn(async move {
            let _admission = admission;
            ShellSession::start(shared, scope, &place, directory, env, slots).await
        })
        .await?
    }

    pub fn session(&self, scope: &Scope, id: &str) -> Option<ShellSession> {
        self.shared.sessions.find(id).filter(|session| session.owner() == scope.id())
    }

    /// As `shut_down`, and then forgets the host's commands and their output.
    pub async fn clear(&self) {
        self.shut_down().await;
        self.shared.records.forget(None);
    }

    /// Ends every running command and every session.
    pub async fn shut_down(&self) {
        let mut endings = JoinSet::new();
        for command in
            self.shared.records.by_id.list().into_iter().filter(|command| command.outcome().is_none())
        {
            endings.spawn(async move { command.end(Ending::Terminated).await });
        }
        for session in self.shared.sessions.list() {
            endings.spawn(async move { session.delete().await });
        }
        endings.join_all().await;
    }
}
