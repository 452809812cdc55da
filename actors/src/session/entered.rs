//! The place in which a command or a terminal starts its process: the host, or a session's sandbox.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd_sys::process::{Executor, Exit, HostExecutor, ProcessSpec};
use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, fcntl_setfl};
use tokio::time::timeout;

use super::{ActivityGuard, Admission, Session};
use crate::error::Error;
use crate::host_writes;

const MAKE_DIRECTORY: &str = r#"{ [ -d "$1" ] || command -p mkdir -p "$1"; } && cd "$1""#;
const MAKE_DIRECTORY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CAUSE_BYTES: usize = 8 << 10;

/// While it exists, its session counts as working.
pub struct Entered(Option<(Session, ActivityGuard)>);

impl Entered {
    /// Hold the admission until the process has started, so that none appears in the middle of a commit.
    pub async fn new(session: Option<Session>) -> Result<(Self, Option<Admission>), Error> {
        let Some(session) = session else { return Ok((Self(None), None)) };
        let (admission, activity) = (session.share().await?, session.keep_active().await?);
        Ok((Self(Some((session, activity))), Some(admission)))
    }

    /// `None` on the host.
    pub fn session(&self) -> Option<(&Session, &ActivityGuard)> {
        self.0.as_ref().map(|(session, activity)| (session, activity))
    }

    pub fn executor(&self) -> Arc<dyn Executor> {
        self.0.as_ref().map_or_else(|| Arc::new(HostExecutor) as _, |(_, activity)| activity.executor())
    }

    pub fn record_writes(&self) {
        record_writes(self.0.as_ref().map(|(session, _)| session));
    }

    /// Makes a request's `cwd` if it is missing, and checks that a process can enter it.
    pub async fn make_directory(&self, path: &Path) -> Result<(), Error> {
        let failure = match &self.0 {
            Some((_, activity)) => make_in_sandbox(activity, path).await?,
            None => {
                let path = path.to_owned();
                let can_enter = |path| Ok(rustix::fs::access(path, rustix::fs::Access::EXEC_OK)?);
                let make = move || std::fs::create_dir_all(&path).and_then(|()| can_enter(path));
                tokio::task::spawn_blocking(make).await?.err().map(|error| error.to_string())
            }
        };
        failure.map_or(Ok(()), |cause| {
            Err(Error::Invalid(format!("cwd {path:?} cannot be used as a directory: {cause}")))
        })
    }
}

/// Records that work in `session`, or else on the host, may have changed workspaces.
pub fn record_writes(session: Option<&Session>) {
    session.map_or_else(host_writes::record_anywhere, Session::record_host_writes);
}

/// Only a process in the sandbox has the session's ids and sees its mounts. Returns why it failed.
async fn make_in_sandbox(activity: &ActivityGuard, path: &Path) -> io::Result<Option<String>> {
    let (shell, env) = activity.shell();
    let argv = vec![shell.into(), "-c".into(), MAKE_DIRECTORY.into(), "sh".into(), path.into()];
    let (errors, writer) = io::pipe()?;
    fcntl_setfl(&errors, OFlags::NONBLOCK)?;
    let spec = ProcessSpec {
        env: env.into_iter().collect(),
        fds: vec![(2, writer.into())],
        ..ProcessSpec::new(argv)
    };
    let mut mkdir = activity.sandbox().spawn(spec).await?;
    Ok(match timeout(MAKE_DIRECTORY_TIMEOUT, mkdir.wait()).await {
        Ok(Some(Exit::Code(0))) => None,
        Ok(_) => {
            let mut cause = Vec::with_capacity(MAX_CAUSE_BYTES);
            let _ = rustix::io::read(&errors, spare_capacity(&mut cause));
            Some(String::from_utf8_lossy(&cause).trim().into())
        }
        Err(_) => {
            activity.sandbox().kill_group(&mkdir);
            Some("its filesystem does not answer".into())
        }
    })
}
