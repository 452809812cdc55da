//! The executor of one shell session, on the host or in a sandbox. It remembers the shells, so that they
//! can be ended together.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use execd_bwrap::{Sandbox, Spool};
use execd_sys::process::table::GRACE;
use execd_sys::process::terminal::JobControl;
use execd_sys::process::{
    BoxFuture, Executor, HostExecutor, Process, ProcessSpec, SpawnError, StopScope, Tag, host,
};
use execd_sys::socket::SocketKind;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, statat};
use rustix::process::{Pid, test_kill_process_group};

use super::{HostSpool, ShellExecutor};

/// In a sandbox nothing tells when the jobs of an ended shell are gone, so only this many are remembered.
const MAX_ENDED_SHELLS: usize = 256;

pub struct ShellGroup {
    place: Place,
    /// The shells that are running, or whose background jobs may be. Oldest first.
    shells: Mutex<Vec<Process>>,
}

enum Place {
    Host(HostSpool),
    Sandbox(Arc<Sandbox>),
}

impl ShellGroup {
    pub fn on_host(spool: HostSpool) -> Self {
        Self { place: Place::Host(spool), shells: Mutex::default() }
    }

    pub(crate) fn in_sandbox(sandbox: Arc<Sandbox>) -> Self {
        Self { place: Place::Sandbox(sandbox), shells: Mutex::default() }
    }

    /// Whether it can still start shells in `present`, which is `None` on the host. A run may have removed
    /// the host's spool, and a reset replaces a sandbox.
    pub fn serves(&self, present: Option<&Arc<Sandbox>>) -> bool {
        match &self.place {
            Place::Host(spool) => spool.is_intact(),
            Place::Sandbox(own) => present.is_some_and(|present| Arc::ptr_eq(own, present)),
        }
    }

    /// Ends the shells and their background jobs, except those that have left with `setsid`.
    pub async fn clear(&self) {
        let shells = std::mem::take(&mut *self.shells.lock());
        match &self.place {
            Place::Host(spool) => host::stop_shells(shells, spool.tags()).await,
            Place::Sandbox(sandbox) => {
                for shell in
                    shells.iter().filter(|shell| shell.is_running() || !is_reused(sandbox, shell.pid))
                {
                    sandbox.stop(shell, StopScope::Session { grace: GRACE }).await;
                }
            }
        }
    }

    fn remember(&self, shell: Process) {
        let mut shells = self.shells.lock();
        match self.place {
            Place::Host(_) => shells.retain(|shell| {
                Pid::from_raw(shell.pid).is_some_and(|group| test_kill_process_group(group).is_ok())
            }),
            Place::Sandbox(_) => {
                let surplus = shells.len().saturating_sub(MAX_ENDED_SHELLS);
                shells.extract_if(..surplus, |shell| !shell.is_running()).for_each(drop);
            }
        }
        shells.push(shell);
    }

    fn executor(&self) -> &dyn Executor {
        match &self.place {
            Place::Host(_) => &HostExecutor,
            Place::Sandbox(sandbox) => &**sandbox,
        }
    }
}

/// Whether another process may have the pid of a shell that has ended. The kernel answers this from memory.
fn is_reused(sandbox: &Sandbox, pid: i32) -> bool {
    sandbox.view().ok().is_none_or(|view| statat(&view.root, format!("proc/{pid}"), AtFlags::empty()).is_ok())
}

impl ShellExecutor for ShellGroup {
    fn inbound(&self) -> &Spool {
        match &self.place {
            Place::Host(host) => &host.spool,
            Place::Sandbox(sandbox) => sandbox.inbound(),
        }
    }

    fn outbound(&self) -> &Spool {
        match &self.place {
            Place::Host(host) => &host.spool,
            Place::Sandbox(sandbox) => sandbox.outbound(),
        }
    }

    fn tag(&self, serial: u64) -> Tag {
        match &self.place {
            Place::Host(host) => host.tag(serial),
            Place::Sandbox(sandbox) => sandbox.tag(serial),
        }
    }
}

impl Executor for ShellGroup {
    fn spawn(&self, spec: ProcessSpec) -> BoxFuture<'_, Result<Process, SpawnError>> {
        Box::pin(
            async move { self.executor().spawn(spec).await.inspect(|shell| self.remember(shell.clone())) },
        )
    }

    fn open_pty(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        self.executor().open_pty()
    }

    fn control_jobs<'a>(&'a self, leader: &'a Process, control: JobControl) -> BoxFuture<'a, ()> {
        self.executor().control_jobs(leader, control)
    }

    fn kill_group(&self, leader: &Process) {
        self.executor().kill_group(leader);
    }

    fn stop<'a>(&'a self, leader: &'a Process, scope: StopScope) -> BoxFuture<'a, ()> {
        self.executor().stop(leader, scope)
    }

    fn open_socket(&self, kind: SocketKind) -> BoxFuture<'_, io::Result<OwnedFd>> {
        self.executor().open_socket(kind)
    }
}
