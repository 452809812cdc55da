//! The one way in which users' programs start on the host, outside any sandbox.
//!
//! It needs no privilege, no namespace and no bubblewrap.

mod child;
mod drain;
mod hardening;
mod landlock;
mod reaper;
mod service;
mod stop;
mod watchdog;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use tokio::io::Interest;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use self::drain::drain;
use self::hardening::{CONFIGURATION_VARIABLES, Hardening};
pub use self::hardening::{
    HardeningReport, HardeningSettings, LandlockPaths, ProtectionState, install_hardening,
};
pub use self::reaper::{Claim, reap_orphans};
pub use self::service::run_service_if_asked;
pub use self::stop::{signal_group, stop_descendants, stop_job, stop_run, stop_shells};
pub use self::watchdog::dismiss_watchdog;
use super::exec::locate;
use super::handle::{Exit, Process};

static WITHHELD: OnceLock<Vec<&str>> = OnceLock::new();

pub type Environment = BTreeMap<OsString, OsString>;

/// Names the variables that `inherited_environment` leaves out. Only the first call counts.
pub fn withhold_variables(names: Vec<&'static str>) {
    let _ = WITHHELD.set(names);
}

/// The daemon's variables, without those that are withheld. Every command's, shell's and terminal's
/// environment starts here, so a secret cannot come back through `$NAME` in a path or a file.
pub fn inherited_environment() -> Environment {
    let withheld = WITHHELD.get().expect("the daemon names them before it serves a request");
    std::env::vars_os().filter(|(name, _)| !withheld.iter().any(|secret| name == secret)).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A process to start. It leads a new session and process group, and has default signal
/// dispositions and the descriptor limit that the daemon started with.
#[derive(Debug, Default)]
pub struct HostProgram {
    /// A bare name is looked for on the `PATH` of `env`. A relative path starts at `cwd`.
    pub program: PathBuf,
    /// With the program's name first.
    pub argv: Vec<OsString>,
    pub env: Environment,
    pub cwd: Option<PathBuf>,
    pub user: Option<Credentials>,
    /// Each gets its number, which is below 64. Standard streams that are not here are `/dev/null`.
    pub fds: Vec<(RawFd, OwnedFd)>,
    /// Makes standard input the session's controlling terminal.
    pub controlling_terminal: bool,
    /// The container's own workload. It stays in the daemon's session, and keeps all its variables.
    pub is_entrypoint: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot enter cwd {0:?}: {1}")]
    Directory(PathBuf, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<LaunchError> for io::Error {
    fn from(error: LaunchError) -> Self {
        match error {
            LaunchError::Io(error) => error,
            LaunchError::Directory(_, ref cause) => Self::new(cause.kind(), error),
        }
    }
}

impl HostProgram {
    /// Blocks until the program is loaded, so call it on one of the runtime's blocking threads.
    /// The process is reaped whether or not anyone waits for it.
    pub fn start(mut self) -> Result<Process, LaunchError> {
        if !self.is_entrypoint && Hardening::get().is_some_and(Hardening::strips_variables) {
            self.env.retain(|name, _| !CONFIGURATION_VARIABLES.iter().any(|variable| name == variable));
        }
        let file = locate(&self.program, self.env.get(OsStr::new("PATH")))?;
        let watchdog = if self.is_entrypoint { None } else { watchdog::ensure_running() };
        let (pid, claim) = child::spawn(&file, self, watchdog)?;
        let leader = watchdog.map(|watchdog| watchdog.add_leader(pid));
        let (exited, exit) = watch::channel(None);
        tokio::spawn(async move {
            let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok();
            exited.send_replace(reap(pid, pidfd).await.ok());
            drop(leader);
            drop(claim);
        });
        Ok(Process { pid: pid.as_raw_pid(), exit })
    }
}

/// Without a pidfd, as before Linux 5.3 and under gVisor, it looks again at every SIGCHLD.
pub async fn reap(pid: Pid, pidfd: Option<OwnedFd>) -> io::Result<Exit> {
    let exit = || -> io::Result<Exit> {
        let (_, status) = waitpid(Some(pid), WaitOptions::NOHANG)?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(status.terminating_signal().map_or(Exit::Code(status.exit_status().unwrap_or(-1)), Exit::Signal))
    };
    if let Some(pidfd) = pidfd.and_then(|pidfd| crate::fd::watch(pidfd, Interest::READABLE).ok()) {
        return pidfd.async_io(Interest::READABLE, |_| exit()).await;
    }
    let mut deaths = signal(SignalKind::child())?;
    loop {
        match exit() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => deaths.recv().await,
            ended => return ended,
        };
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use rustix::fs::{Mode, OFlags};

    use super::*;

    fn shell(code: &str) -> HostProgram {
        HostProgram {
            argv: ["sh", "-c", code].map(Into::into).into(),
            program: "sh".into(),
            ..Default::default()
        }
    }

    #[tokio::test]
    async fn a_child_is_reaped_without_a_pidfd() {
        let (pid, _claim) = child::spawn("/bin/sh".as_ref(), shell("sleep 0.05; exit 7"), None).unwrap();
        assert_eq!(reap(pid, None).await.unwrap(), Exit::Code(7));
    }

    #[tokio::test]
    async fn a_terminal_becomes_the_controlling_one() {
        use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&master).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave = rustix::fs::open(ptsname(&master, Vec::new()).unwrap(), flags, Mode::empty()).unwrap();
        let fds = vec![(0, slave.try_clone().unwrap())];
        let program = HostProgram { fds, controlling_terminal: true, ..shell("printf ok >/dev/tty") };
        let (pid, _claim) = child::spawn("/bin/sh".as_ref(), program, None).unwrap();
        assert_eq!(reap(pid, None).await.unwrap(), Exit::Code(0));
        let mut heard = [0; 2];
        std::fs::File::from(master).read_exact(&mut heard).unwrap();
        assert_eq!(&heard, b"ok");
    }
}
