//! A terminal's shell, on the host or in a session.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use execd_sys::process::Exit;
use execd_sys::process::host::{HostProgram, signal_group};
use execd_sys::process::terminal::JobControl;
use rustix::process::Signal;
use tokio::task::spawn_blocking;

use super::spec::TerminalSpec;
use super::streams::{Mode, Streams};
use crate::error::Error;
use crate::session::{SandboxChild, Session};

pub enum Process {
    Host(execd_sys::process::Process),
    Isolated(SandboxChild),
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Self::Host(shell) = self
            && shell.is_running()
        {
            signal_group(shell, Signal::KILL);
        }
    }
}

async fn start_on_host(
    spec: &TerminalSpec,
    streams: [OwnedFd; 3],
) -> io::Result<execd_sys::process::Process> {
    let program = HostProgram {
        program: spec.argv[0].clone().into(),
        argv: spec.argv.clone(),
        env: spec.env.iter().cloned().collect(),
        cwd: Some(spec.cwd.clone()),
        controlling_terminal: rustix::termios::isatty(&streams[0]),
        fds: (0..).zip(streams).collect(),
        ..HostProgram::default()
    };
    Ok(spawn_blocking(|| program.start()).await??)
}

impl Process {
    pub async fn start(
        spec: Arc<TerminalSpec>,
        session: Option<Session>,
        mode: Mode,
    ) -> Result<(Streams, Self), Error> {
        if let Some(session) = session {
            let (streams, guest) = session.start_terminal(&spec, mode).await?;
            return Ok((streams, Self::Isolated(guest)));
        }
        let (streams, theirs) = Streams::open(mode, None)?;
        Ok((streams, Self::Host(start_on_host(&spec, theirs).await?)))
    }

    /// The exit code, or -1 if it was killed. This is cancel safe.
    pub async fn wait(&mut self) -> i32 {
        let exit = match self {
            Self::Host(shell) => shell.wait().await.inspect(|_| crate::host_writes::record_anywhere()),
            Self::Isolated(guest) => guest.wait().await,
        };
        if let Some(Exit::Code(code)) = exit { code } else { -1 }
    }

    pub async fn control(&mut self, control: JobControl) {
        match self {
            Self::Host(shell) => {
                let shell = shell.clone();
                // Once it has ended, its pid may be another's.
                drop(spawn_blocking(move || shell.is_running().then(|| control.apply(shell.pid))).await);
            }
            Self::Isolated(guest) => guest.control(control).await,
        }
    }
}
