//! Runs the hooks of the daemon's own container. Unlike commands, they write to the daemon's own output, and no
//! limit on commands can hold them up.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use execd_sys::environment::is_reserved;
use execd_sys::process::host::inherited_environment;
use execd_sys::process::table::SIGNAL_TIMEOUT;
use execd_sys::process::{Executor, Exit, HostExecutor, Process, ProcessSpec, StopScope};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Hook, Hooks, Runner};
use crate::error::Error;

/// Between the SIGTERM and the SIGKILL of a hook that is cancelled.
const CANCEL_GRACE: Duration = Duration::from_secs(3);

/// One run of a container's hooks. After `stop`, it starts no more.
#[derive(Clone, Default)]
pub struct HostHooks {
    stopping: CancellationToken,
    tasks: TaskTracker,
    /// The latest process of each hook, by name.
    latest: Arc<Mutex<HashMap<String, Process>>>,
}

impl HostHooks {
    /// Waits for `preStart`, and then starts the schedule.
    pub async fn start(&self, hooks: Hooks) -> Result<(), Error> {
        let runner = Runner::Host(self.clone());
        hooks.run_pre_start(&runner).await?;
        let schedule = async move { hooks.run_periodic(&runner).await };
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(schedule));
        Ok(())
    }

    /// Ends the schedule and the hooks that are running, and waits for them.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// The text follows the hook's name in a sentence, and `None` is success.
    pub(super) async fn failure_of(&self, hook: &Hook) -> Result<Option<String>, Error> {
        if self.latest.lock().get(&hook.name).is_some_and(Process::is_running) {
            return Ok(Some("is skipped, since its last run has outlasted SIGKILL".into()));
        }
        let mut env = inherited_environment();
        env.retain(|name, _| !is_reserved(name));
        let stdout = io::stdout().as_fd().try_clone_to_owned()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        let argv = hook.argv.iter().map(Into::into).collect();
        let spec = ProcessSpec { env, fds: vec![(1, stdout), (2, stderr)], ..ProcessSpec::new(argv) };
        // In a task, so that the process is stopped even if the caller is dropped.
        Ok(self.tasks.spawn(self.clone().run(hook.clone(), spec)).await?)
    }

    async fn run(self, hook: Hook, spec: ProcessSpec) -> Option<String> {
        let mut process = match HostExecutor.spawn(spec).await {
            Ok(process) => process,
            Err(error) => return Some(format!("did not start: {error}")),
        };
        self.latest.lock().insert(hook.name, process.clone());
        let (how, grace) = tokio::select! {
            biased;
            exit = process.wait() => return match exit {
                Some(Exit::Code(0)) => None,
                Some(Exit::Code(code)) => Some(format!("exited with status {code}")),
                Some(Exit::Signal(signal)) => Some(format!("was killed by signal {signal}")),
                None => Some("ended with no status".into()),
            },
            () = sleep(hook.timeout) => ("timed out", Duration::ZERO),
            () = self.stopping.cancelled() => ("was stopped", CANCEL_GRACE),
        };
        HostExecutor.stop(&process, StopScope::Session { grace }).await;
        let _ = timeout(SIGNAL_TIMEOUT, process.wait()).await;
        Some(how.into())
    }
}
