//! A process of a terminal, on the host or in a session.

use std::sync::Arc;

use execd_sys::process::terminal::JobControl;
use execd_sys::process::{self, Exit};

use super::spec::TerminalSpec;
use super::streams::{Mode, Streams};
use crate::error::Error;
use crate::session::{Entered, Session};

/// Dropping it while it runs, as a panic would, kills its process group.
pub struct Process {
    process: process::Process,
    place: Entered,
}

impl Process {
    pub async fn start(
        spec: Arc<TerminalSpec>,
        session: Option<Session>,
        mode: Mode,
    ) -> Result<(Streams, Self), Error> {
        let (place, _admission) = Entered::new(session).await?;
        let executor = place.executor();
        let (streams, theirs) = Streams::open(mode, &*executor)?;
        let process =
            executor.spawn(spec.process.with_streams(theirs)).await.map_err(std::io::Error::from)?;
        Ok((streams, Self { process, place }))
    }

    /// The exit code, or -1 if it was killed. This is cancel safe.
    pub async fn wait(&mut self) -> i32 {
        let exit = self.process.wait().await;
        self.place.record_writes();
        if let Some(Exit::Code(code)) = exit { code } else { -1 }
    }

    pub async fn control(&mut self, control: JobControl) {
        self.place.executor().control_jobs(&self.process, control).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.process.is_running() {
            self.place.executor().kill_group(&self.process);
        }
    }
}
