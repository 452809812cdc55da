//! What the shell driver needs of an executor, beyond starting and stopping processes.

mod host;

use std::io;
use std::os::fd::OwnedFd;

use execd_bwrap::{Program, Sandbox, Spool};
use execd_sys::process::{Process, ProcessSpec, StopScope, Tag};

pub use self::host::HostShellExecutor;

/// An executor with the directories through which the daemon and a session's shells exchange files.
pub trait ShellExecutor: execd_sys::process::Executor {
    /// For the daemon's files and FIFOs.
    fn inbound(&self) -> &Spool;

    /// For the state that shells save.
    fn outbound(&self) -> &Spool;

    /// A tag that no other process within reach of `stop` has.
    fn tag(&self, serial: u64) -> Tag;
}

impl ShellExecutor for Sandbox {
    fn inbound(&self) -> &Spool {
        self.inbound()
    }

    fn outbound(&self) -> &Spool {
        self.outbound()
    }

    fn tag(&self, serial: u64) -> Tag {
        Tag::new(serial)
    }
}

pub type HostExecutor = HostShellExecutor;

/// The former interface of `ShellExecutor`.
pub trait Executor: Send + Sync + 'static {
    fn inbound(&self) -> &Spool;
    fn outbound(&self) -> &Spool;
    fn tag(&self, serial: u64) -> Tag;
    fn spawn(&self, program: Program, fds: Vec<OwnedFd>) -> impl Future<Output = io::Result<Process>> + Send;
    fn stop(&self, tag: Tag, shell: &Process) -> impl Future<Output = ()> + Send;
}

impl<E: ShellExecutor> Executor for E {
    fn inbound(&self) -> &Spool {
        ShellExecutor::inbound(self)
    }

    fn outbound(&self) -> &Spool {
        ShellExecutor::outbound(self)
    }

    fn tag(&self, serial: u64) -> Tag {
        ShellExecutor::tag(self, serial)
    }

    async fn spawn(&self, program: Program, fds: Vec<OwnedFd>) -> io::Result<Process> {
        let env = program.env.into_iter().collect();
        let fds = program.fd_numbers.into_iter().zip(fds).collect();
        let spec = ProcessSpec { env, fds, ..ProcessSpec::new(program.argv) };
        Ok(execd_sys::process::Executor::spawn(self, spec).await?)
    }

    async fn stop(&self, tag: Tag, shell: &Process) {
        execd_sys::process::Executor::stop(self, shell, StopScope::Run(tag)).await;
    }
}
