//! Where a shell runs: in a sandbox, or on the host.

mod host;

use std::io;
use std::os::fd::OwnedFd;

use execd_bwrap::{Program, Sandbox, Spool};
use execd_sys::process::{Process, Tag};

pub use self::host::HostExecutor;

/// All that the shell driver needs of the place where its shells run.
pub trait Executor: Send + Sync + 'static {
    /// For the daemon's files and FIFOs.
    fn inbound(&self) -> &Spool;

    /// For the state that shells save.
    fn outbound(&self) -> &Spool;

    /// A tag that no other process within reach of `stop` has.
    fn tag(&self, serial: u64) -> Tag;

    fn spawn(&self, program: Program, fds: Vec<OwnedFd>) -> impl Future<Output = io::Result<Process>> + Send;

    /// Ends `shell` and every process with `tag`, and waits for that.
    fn stop(&self, tag: Tag, shell: &Process) -> impl Future<Output = ()> + Send;
}

impl Executor for Sandbox {
    fn inbound(&self) -> &Spool {
        self.inbound()
    }

    fn outbound(&self) -> &Spool {
        self.outbound()
    }

    fn tag(&self, serial: u64) -> Tag {
        Tag::new(serial)
    }

    async fn spawn(&self, program: Program, fds: Vec<OwnedFd>) -> io::Result<Process> {
        self.spawn(program, fds).await
    }

    async fn stop(&self, tag: Tag, shell: &Process) {
        // This fails only if the sandbox is gone, which does the job too.
        let _ = self.stop(tag, shell.pid).await;
    }
}
