//! Gives one thread another identity for file access, so that the kernel does the checking.

use std::ffi::CString;
use std::io;

use nix::unistd::{User, getgrouplist, setfsgid, setfsuid};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, getgroups, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups};

use crate::error::{Error, Result};

pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<Gid>,
    /// Groups that may stay if the daemon has no right to drop them.
    pub tolerated_groups: Vec<Gid>,
    pub capabilities: CapabilitySet,
}

impl Credentials {
    /// The groups and capabilities that a login would give. The ids need no account.
    pub fn of_account(uid: u32, gid: u32, account: Option<&User>) -> Self {
        let name = account.and_then(|account| CString::new(account.name.as_str()).ok());
        let listed = name.and_then(|name| getgrouplist(&name, gid.into()).ok()).unwrap_or(vec![gid.into()]);
        let groups: Vec<_> = listed.iter().map(|group| Gid::from_raw(group.as_raw())).collect();
        let capabilities = if uid == 0 { CapabilitySet::all() } else { CapabilitySet::empty() };
        Self { uid, gid, tolerated_groups: groups.clone(), groups, capabilities }
    }

    /// Changes the calling thread permanently. Any thread that it starts would inherit the change.
    pub fn assume(&self) -> Result<()> {
        let switched = self.switch();
        execd_sys::process::die_with_daemon();
        switched.map_err(|cause| Error::Identity { uid: self.uid, gid: self.gid, cause })
    }

    fn switch(&self) -> io::Result<()> {
        if let Err(errno) = set_thread_groups(&self.groups)
            && !getgroups()?.iter().all(|group| self.tolerated_groups.contains(group))
        {
            return Err(errno.into());
        }
        // Only the filesystem ids: with the real or saved uid, that user could signal the daemon.
        let uid = self.uid.into();
        let gid = self.gid.into();
        if (setfsgid(gid), setfsuid(uid)) != (gid, uid) {
            // The change has reset this for the whole process to `fs.suid_dumpable`, which may allow dumps.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        // These calls report no failure, but each returns the id that was in force.
        if (setfsuid(uid), setfsgid(gid)) != (uid, gid) {
            return Err(Errno::PERM.into());
        }
        let kept = capabilities(None)?.permitted & self.capabilities;
        let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
        Ok(set_capabilities(None, sets)?)
    }
}
