//! The back ends that create a sandbox's namespaces.
//!
//! Both back ends start from the fork server, which holds a `template` of the filesystem. Init does
//! all the rest (scratch directories, workspaces, identity, seccomp), so they isolate alike.

mod bubblewrap;
mod native;

use std::io;

pub use self::bubblewrap::Bubblewrap;
pub use self::native::Native;
use crate::fork_server::Launch;

/// Starts our init as PID 1 of new mount, pid, IPC and UTS namespaces.
pub trait Isolator: Send + Sync {
    fn name(&self) -> &'static str;

    fn version(&self) -> &str;

    /// The sandbox sees the host's mounts as of `epoch` or later. This blocks.
    fn launch(&self, share_net: bool, epoch: u64) -> io::Result<Launch>;
}
