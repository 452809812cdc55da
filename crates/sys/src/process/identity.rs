//! The ids and capabilities of a process.

use std::io;
use std::os::fd::OwnedFd;

use nix::unistd::{Gid, Uid};
use rustix::fs::{Mode, OFlags, openat};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

pub fn own_ids() -> (u32, u32) {
    (Uid::effective().as_raw(), Gid::effective().as_raw())
}

/// Maps one uid and one gid, each given as inside and outside, in the caller's new user namespace.
pub fn map_own_ids(proc: &OwnedFd, uid: (u32, u32), gid: (u32, u32)) -> io::Result<()> {
    let line = |(inside, outside)| format!("{inside} {outside} 1");
    for (name, text) in
        [("self/setgroups", "deny".into()), ("self/uid_map", line(uid)), ("self/gid_map", line(gid))]
    {
        rustix::io::write(
            openat(proc, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
            text.as_bytes(),
        )?;
    }
    Ok(())
}

/// The capabilities that a root workload keeps, so that it can work on any file.
pub const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);

/// Who the workload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// Whether the ids exist only in a user namespace, where they stand for the daemon's own.
    pub mapped: bool,
}
