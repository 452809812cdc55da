//! The freezer of a v2 group. It needs no controller, so it also works beside v1 hierarchies.
//!
//! The v1 freezer is not used: SIGKILL does not end a process that it has frozen, so a sandbox
//! that was killed while paused would never go.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

/// `cgroup.freeze` and `cgroup.events`. The daemon opens them, since init's `/sys` is read-only.
#[derive(Clone)]
pub struct Freezer(Rc<[File; 2]>);

impl Freezer {
    /// Takes the two files from the end of `fds`.
    pub fn take_from(fds: &mut Vec<OwnedFd>) -> Option<Self> {
        let events = fds.pop()?;
        Some(Self(Rc::new([fds.pop()?.into(), events.into()])))
    }

    pub fn set(&self, frozen: bool) -> io::Result<()> {
        self.0[0].write_all_at(if frozen { b"1" } else { b"0" }, 0)
    }

    /// Whether every process has come to a halt.
    pub fn is_frozen(&self) -> io::Result<bool> {
        let mut events = [0; 256];
        let length = self.0[1].read_at(&mut events, 0)?;
        Ok(events[..length].split(|byte| *byte == b'\n').any(|line| line == b"frozen 1"))
    }
}
