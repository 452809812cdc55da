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

use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, waitpid};
use tokio::io::Interest;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use self::drain::drain;
use self::hardening::{CONFIGURATION_VARIABLES, Hardening};
pub use self::hardening::{
    HardeningReport, HardeningSettings, InvalidSetting, LandlockPaths, ProtectionState, install_hardening,
};
pub use self::reaper::{Claim, reap_orphans};
pub use self::service::run_service_if_asked;
pub use self::stop::{signal_group, stop_descendants, stop_orphans, stop_shells};
pub use self::watchdog::{dismiss_watchdog, kill_user_processes};
use super::executor::{BoxFuture, Executor, SpawnError};
use super::handle::{Exit, Process};
pub use super::spec::Environment;
use super::spec::ProcessSpec;
use super::stop::StopScope;
use super::terminal::{self, JobControl};
use crate::socket::SocketKind;

static WITHHELD: OnceLock<Vec<&str>> = OnceLock::new();

/// Names the variables that `inherited_environment` leaves out. Only the first call counts.
pub fn withhold_variables(names: Vec<&'static str>) {
    let _ = WITHHELD.set(names);
}

/// The daemon's variables, without those that are withheld. Every command's, shell's and terminal's
/// environment starts here, so a secret cannot come back through `$NAME` in a path or a file.
pub fn inherited_environment() -> Environment {
    let withheld = WITHHELD.get().expect("the daemon names them before it serves a request");
    let mut variables = crate::environment::variables();
    variables.retain(|name, _| !withheld.iter().any(|secret| name == secret));
    variables
}

/// Runs processes directly on the host.
pub struct HostExecutor;

impl Executor for HostExecutor {
    fn spawn(&self, spec: ProcessSpec) -> BoxFuture<'_, Result<Process, SpawnError>> {
        Box::pin(async { spawn_blocking(|| start(spec, Role::User)).await.map_err(io::Error::from)? })
    }

    fn spawn_blocking(&self, spec: ProcessSpec) -> Result<Process, SpawnError> {
        start(spec, Role::User)
    }

    fn open_pty(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        terminal::open_pair(None)
    }

    fn control_jobs<'a>(&'a self, leader: &'a Process, control: JobControl) -> BoxFuture<'a, ()> {
        let leader = leader.clone();
        Box::pin(async move {
            // Once the leader has exited, its pid may belong to another process.
            let _ = spawn_blocking(move || leader.is_running().then(|| control.apply(leader.pid))).await;
        })
    }

    fn kill_group(&self, leader: &Process) {
        signal_group(leader, Signal::KILL);
    }

    fn stop<'a>(&'a self, leader: &'a Process, scope: StopScope) -> BoxFuture<'a, ()> {
        Box::pin(stop::stop(leader, scope))
    }

    fn open_socket(&self, kind: SocketKind) -> BoxFuture<'_, io::Result<OwnedFd>> {
        Box::pin(async move { kind.open() })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A command, a shell or a terminal.
    User,
    Entrypoint,
}

/// Starts the container's own workload. It stays in the daemon's session, keeps all its variables,
/// and is not killed by the watchdog. This blocks.
pub fn spawn_entrypoint(spec: ProcessSpec) -> Result<Process, SpawnError> {
    start(spec, Role::Entrypoint)
}

/// Blocks until the program is loaded.
fn start(mut spec: ProcessSpec, role: Role) -> Result<Process, SpawnError> {
    if role == Role::User && Hardening::get().is_some_and(Hardening::strips_variables) {
        spec.env.retain(|name, _| !CONFIGURATION_VARIABLES.iter().any(|variable| name == variable));
    }
    let file = spec.locate()?;
    let watchdog = if role == Role::User { watchdog::ensure_running() } else { None };
    let (pid, claim) = child::spawn(&file, spec, role, watchdog)?;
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

/// Waits for a child to exit. Without a pidfd, as before Linux 5.3 and under gVisor, this checks at
/// every SIGCHLD.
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

    fn shell(code: &str) -> ProcessSpec {
        ProcessSpec::new(["sh", "-c", code].map(Into::into).into())
    }

    #[tokio::test]
    async fn a_child_is_reaped_without_a_pidfd() {
        let (pid, _claim) =
            child::spawn("/bin/sh".as_ref(), shell("sleep 0.05; exit 7"), Role::User, None).unwrap();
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
        let spec = ProcessSpec { fds, ..shell("printf ok >/dev/tty") };
        let (pid, _claim) = child::spawn("/bin/sh".as_ref(), spec, Role::User, None).unwrap();
        assert_eq!(reap(pid, None).await.unwrap(), Exit::Code(0));
        let mut heard = [0; 2];
        std::fs::File::from(master).read_exact(&mut heard).unwrap();
        assert_eq!(&heard, b"ok");
    }
}
