//! What the shell driver needs of an executor, beyond starting and stopping processes.

mod group;
mod host;

use execd_bwrap::{Sandbox, Spool};
use execd_sys::process::{Executor, Tag};

pub use self::group::ShellGroup;
pub use self::host::HostSpool;

/// An executor with the directories through which the daemon and a session's shells exchange files.
pub trait ShellExecutor: Executor {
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
