//! Hooks: a command that runs before the entrypoint, and commands that run on a schedule.

mod host;
mod schedule;

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_api::lifecycle as api;
use execd_conf::{HookConfig, HooksConfig};
use futures_util::future::join_all;

pub use self::host::HostHooks;
use self::schedule::Schedule;
use crate::command::{CommandRequest, Commands};
use crate::error::Error;
use crate::scope::Scope;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_START_SECONDS: u64 = 3 * 3600;
const MAX_PERIODIC_SECONDS: u64 = 300;
const MAX_PERIODIC_HOOKS: usize = 32;
const MAX_HOOK_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default)]
pub struct Hooks {
    pre_start: Option<Hook>,
    periodic: Vec<(Schedule, Hook)>,
}

#[derive(Clone, Debug)]
struct Hook {
    name: String,
    argv: Vec<String>,
    timeout: Duration,
}

/// Where hooks run.
pub(crate) enum Runner {
    /// As the sandbox's commands.
    Sandbox(Arc<Commands>, Scope),
    Host(HostHooks),
}

impl Runner {
    fn scope(&self) -> Option<&Scope> {
        match self {
            Self::Sandbox(_, scope) => Some(scope),
            Self::Host(_) => None,
        }
    }
}

impl Hooks {
    /// As `check`, for the daemon's own container.
    pub fn of_container(config: &HooksConfig) -> Result<Self, String> {
        if let Some(version @ 2..) = config.version {
            return Err(format!("version {version} is not supported; the only one is 1"));
        }
        let pre_start = config
            .pre_start
            .clone()
            .map(|HookConfig { command, timeout_seconds, .. }| api::StartHook { command, timeout_seconds });
        let periodic = config.periodic.iter().flatten().cloned().map(|hook| api::PeriodicHook {
            name: hook.name.unwrap_or_default(),
            schedule: hook.schedule.unwrap_or_default(),
            command: hook.command,
            timeout_seconds: hook.timeout_seconds,
        });
        Self::check(&api::Hooks { pre_start, periodic: Some(periodic.collect()), ..api::Hooks::default() })
    }

    /// The error names the field. This blocks.
    pub fn check(request: &api::Hooks) -> Result<Self, String> {
        for (field, given) in
            [("idlePolicy", &request.idle_policy), ("renewalPolicy", &request.renewal_policy)]
        {
            if given.is_some() {
                return Err(format!("{field} is not supported"));
            }
        }
        let periodic = request.periodic.as_deref().unwrap_or_default();
        if periodic.len() > MAX_PERIODIC_HOOKS {
            return Err(format!("periodic takes at most {MAX_PERIODIC_HOOKS} hooks"));
        }
        let mut names = HashSet::new();
        let periodic = periodic.iter().map(|hook| {
            let name = hook.name.trim();
            if name.is_empty() || !names.insert(name) {
                return Err(format!("periodic hook {name:?} needs a name of its own"));
            }
            let schedule = (hook.schedule.parse())
                .map_err(|cause| format!("periodic hook {name:?} has a bad schedule: {cause}"))?;
            let name = format!("periodic hook {name:?}");
            Ok((schedule, Hook::new(name, &hook.command, hook.timeout_seconds, MAX_PERIODIC_SECONDS)?))
        });
        let pre_start = (request.pre_start.as_ref())
            .map(|hook| Hook::new("preStart".into(), &hook.command, hook.timeout_seconds, MAX_START_SECONDS));
        Ok(Self { pre_start: pre_start.transpose()?, periodic: periodic.collect::<Result<_, _>>()? })
    }

    pub fn has_pre_start(&self) -> bool {
        self.pre_start.is_some()
    }

    pub(crate) async fn run_pre_start(&self, runner: &Runner) -> Result<(), Error> {
        match &self.pre_start {
            Some(hook) => hook.run(runner).await,
            None => Ok(()),
        }
    }

    /// Runs the periodic hooks until it is dropped. A turn is skipped while the last one still runs.
    pub(crate) async fn run_periodic(&self, runner: &Runner) -> Infallible {
        let repeat = async |(schedule, hook): &(Schedule, Hook)| {
            let mut due = SystemTime::now();
            // The timer and the clock may differ a little, which must not give one turn twice.
            while let Some(next) = schedule.next_after(due.max(SystemTime::now())) {
                due = next;
                tokio::time::sleep(due.duration_since(SystemTime::now()).unwrap_or_default()).await;
                if !runner.scope().is_some_and(Scope::is_paused)
                    && let Err(error) = hook.run(runner).await
                {
                    let sandbox = runner.scope().and_then(Scope::id).map(tracing::field::display);
                    tracing::warn!(sandbox, cause = ?error.to_string(), "a hook failed");
                }
            }
        };
        join_all(self.periodic.iter().map(repeat)).await;
        std::future::pending().await
    }
}

impl Hook {
    fn new(name: String, argv: &[String], seconds: Option<u64>, max_seconds: u64) -> Result<Self, String> {
        if argv.first().is_none_or(|program| program.trim().is_empty()) {
            return Err(format!("{name} has no command"));
        }
        if argv.iter().any(|word| word.contains('\0')) {
            return Err(format!("{name} has a NUL character in its command"));
        }
        if argv.iter().map(|word| word.len() + 1).sum::<usize>() + name.len() > MAX_HOOK_BYTES {
            return Err(format!("{name:.100} exceeds {MAX_HOOK_BYTES} bytes"));
        }
        let timeout = match seconds.unwrap_or(0) {
            0 => DEFAULT_TIMEOUT,
            seconds if seconds <= max_seconds => Duration::from_secs(seconds),
            _ => return Err(format!("{name} takes a timeoutSeconds of at most {max_seconds}")),
        };
        Ok(Self { name, argv: argv.into(), timeout })
    }

    async fn run(&self, runner: &Runner) -> Result<(), Error> {
        let failure = match runner {
            Runner::Sandbox(commands, scope) => {
                let request =
                    CommandRequest { timeout: self.timeout, ..CommandRequest::argv(self.argv.clone()) };
                let (command, _) = commands.run(scope, request).await?;
                command.failure().await
            }
            Runner::Host(host) => host.failure_of(self).await?,
        };
        match failure {
            Some(cause) => Err(Error::Invalid(format!("{} {cause}", self.name))),
            None => Ok(()),
        }
    }
}
