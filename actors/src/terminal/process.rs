//! A process of a terminal, on the host or in a session.

use std::sync::Arc;

use execd_sys::process::terminal::JobControl;
use execd_sys::process::{self, Executor, Exit, HostExecutor, ProcessSpec};

use super::spec::TerminalSpec;
use super::streams::{Mode, Streams};
use crate::error::Error;
use crate::session::{ActivityGuard, Session};

/// Dropping it while it runs, as a panic would, kills its process group.
pub struct Process {
    process: process::Process,
    executor: Arc<dyn Executor>,
    session: Option<(Session, ActivityGuard)>,
}

impl Process {
    pub async fn start(
        spec: Arc<TerminalSpec>,
        session: Option<Session>,
        mode: Mode,
    ) -> Result<(Streams, Self), Error> {
        Self::spawn(&spec.process, session, mode).await
    }

    pub(super) async fn spawn(
        spec: &ProcessSpec,
        session: Option<Session>,
        mode: Mode,
    ) -> Result<(Streams, Self), Error> {
        // Held only during the start, so that no process appears in the middle of a commit.
        let _admission;
        let (executor, session): (Arc<dyn Executor>, _) = match session {
            Some(session) => {
                _admission = session.share().await?;
                let activity = session.keep_active().await?;
                (activity.executor(), Some((session, activity)))
            }
            None => (Arc::new(HostExecutor), None),
        };
        let (streams, theirs) = Streams::open(mode, &*executor)?;
        let process = executor.spawn(spec.with_streams(theirs)).await.map_err(std::io::Error::from)?;
        Ok((streams, Self { process, executor, session }))
    }

    /// The exit code, or -1 if it was killed. This is cancel safe.
    pub async fn wait(&mut self) -> i32 {
        let exit = self.process.wait().await;
        match &self.session {
            Some((session, _)) => session.record_host_writes(),
            None => crate::host_writes::record_anywhere(),
        }
        if let Some(Exit::Code(code)) = exit { code } else { -1 }
    }

    pub async fn control(&mut self, control: JobControl) {
        self.executor.control_jobs(&self.process, control).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.process.is_running() {
            self.executor.kill_group(&self.process);
        }
    }
}
