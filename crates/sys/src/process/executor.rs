//! The interface through which users' processes are started, signalled and stopped.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::pin::Pin;

use tokio::net::TcpStream;

use super::handle::Process;
use super::spec::ProcessSpec;
use super::stop::StopScope;
use super::terminal::JobControl;
use crate::socket::{SocketKind, connect_loopback};

/// An `async fn` in a trait would rule out `dyn Executor`.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Where processes run: the host, or one sandbox.
///
/// A pid has a meaning only in its own pid namespace, so each `leader` must come from this executor.
pub trait Executor: Send + Sync + 'static {
    /// Resolves once the program is loaded. The process is reaped whether or not anyone waits for it.
    fn spawn(&self, spec: ProcessSpec) -> BoxFuture<'_, Result<Process, SpawnError>>;

    /// As `spawn`, for a caller on one of the runtime's blocking threads.
    fn spawn_blocking(&self, spec: ProcessSpec) -> Result<Process, SpawnError> {
        tokio::runtime::Handle::current().block_on(self.spawn(spec))
    }

    /// The master and the slave of a new pseudo-terminal, whose name is valid for this executor's processes.
    fn open_pty(&self) -> io::Result<(OwnedFd, OwnedFd)>;

    /// Signals the jobs under `leader`, unless it has exited.
    fn control_jobs<'a>(&'a self, leader: &'a Process, control: JobControl) -> BoxFuture<'a, ()>;

    /// Sends SIGKILL to the process group of `leader`. This does not wait, so `Drop` can call it.
    fn kill_group(&self, leader: &Process);

    /// Ends `leader` and the other processes in `scope`, and waits until they are gone.
    fn stop<'a>(&'a self, leader: &'a Process, scope: StopScope) -> BoxFuture<'a, ()>;

    /// A new non-blocking socket in the network of this executor's processes.
    fn open_socket(&self, kind: SocketKind) -> BoxFuture<'_, io::Result<OwnedFd>>;

    /// Connects to the server at `port` on the loopback of this executor's processes.
    fn connect(&self, port: u16) -> BoxFuture<'_, io::Result<TcpStream>> {
        Box::pin(connect_loopback(self, port))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    #[error("cannot enter cwd {0:?}: {1}")]
    Directory(PathBuf, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<SpawnError> for io::Error {
    fn from(error: SpawnError) -> Self {
        match error {
            SpawnError::Io(error) => error,
            SpawnError::Directory(_, ref cause) => Self::new(cause.kind(), error),
        }
    }
}
