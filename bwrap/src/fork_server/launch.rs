//! A sandbox that has just been started, and its outermost process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use execd_sys::process::host::{Claim, reap};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::timeout;

const MAX_EXPLANATION_BYTES: u64 = 4096;
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Launch {
    /// Init is at the other end.
    pub(crate) socket: UnixStream,
    /// The child's standard error, which explains a failed start.
    pub(crate) errors: OwnedFd,
    pub(crate) process: SandboxProcess,
    /// Whether that process is init itself.
    pub(crate) is_init: bool,
    /// It sees the host's mounts as of this epoch or later.
    pub(crate) epoch: u64,
    /// Whether its fork server was started for it.
    pub(crate) is_from_new_template: bool,
}

/// A child of the daemon that lasts as long as any process of the sandbox. Dropping it unreaped
/// kills it, and reaps it in the background.
pub struct SandboxProcess(Option<(Pid, Claim)>);

impl SandboxProcess {
    pub(super) fn new(pid: i32, claim: Claim) -> Self {
        Self(Pid::from_raw(pid).map(|pid| (pid, claim)))
    }

    pub fn pid(&self) -> Option<Pid> {
        self.0.as_ref().map(|(pid, _)| *pid)
    }

    pub async fn wait(mut self) {
        if let Some((pid, _claim)) = self.0.take() {
            let _ = reap(pid, pidfd_open(pid, PidfdFlags::empty()).ok()).await;
        }
    }
}

impl Drop for SandboxProcess {
    fn drop(&mut self) {
        if let (Some((pid, claim)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            // Until it is reaped, the pid is still its own.
            let _ = kill_process(pid, Signal::KILL);
            runtime.spawn(async move {
                let _ = reap(pid, None).await;
                drop(claim);
            });
        }
    }
}

/// What a sandbox that failed to start wrote to `errors`, or `error` if it wrote nothing.
pub async fn explain(errors: OwnedFd, error: io::Error) -> io::Error {
    let mut message = Vec::new();
    if let Ok(errors) = pipe::Receiver::from_owned_fd(errors) {
        let _ =
            timeout(EXPLANATION_TIMEOUT, errors.take(MAX_EXPLANATION_BYTES).read_to_end(&mut message)).await;
    }
    if message.is_empty() {
        error
    } else {
        io::Error::other(String::from_utf8_lossy(&message).trim().to_owned())
    }
}
