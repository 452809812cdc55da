//! The seam between sessions and the program that builds their namespaces.

use std::io;
use std::os::fd::OwnedFd;

use crate::Base;

/// Builds namespaces and a root directory, and starts our init in them as PID 1.
///
/// Init does the rest (workspaces, identity, seccomp), so that every back end isolates alike.
pub trait Isolator: Send + Sync {
    fn name(&self) -> &'static str;

    fn version(&self) -> &str;

    /// Starts a sandbox whose init talks over `socket`. This may block.
    fn launch(&self, base: &Base, socket: OwnedFd) -> io::Result<Launch>;
}

/// The process that holds a sandbox up. It leads its own process group, and explains a failed
/// start on its piped standard error.
pub struct Launch(pub tokio::process::Child);
