//! The steps by which a child gives up privilege between fork and exec, on the host and in a sandbox.
//!
//! They are listed in the order of use, since each needs a privilege that a later one takes away. The
//! child may share its parent's memory, so they make only plain system calls. The C library's `setuid`
//! family is not among those: it would signal the parent's threads.

use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Gid, Resource, Rlimit, Uid, getegid, geteuid, getrlimit, set_dumpable_behavior,
    setrlimit,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, capability_is_in_bounding_set, clear_ambient_capability_set,
    configure_capability_in_ambient_set, remove_capability_from_bounding_set, set_capabilities,
    set_thread_res_gid, set_thread_res_uid,
};

/// Docker's default capabilities, less `MKNOD`: no device cgroup limits what a node would open.
pub const CONTAINER_CAPABILITIES: CapabilitySet = super::FILE_CAPABILITIES
    .union(CapabilitySet::AUDIT_WRITE)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

/// Goes back to the soft limit that [`crate::fd::raise_fd_limit`] returned.
pub fn restore_fd_limit(original: Option<u64>) -> Result<(), Errno> {
    setrlimit(Resource::Nofile, Rlimit { current: original, ..getrlimit(Resource::Nofile) })
}

/// Removes all but `kept` from the bounding set, whose capabilities root would regain at exec.
pub fn trim_bounding_set(kept: CapabilitySet) -> Result<(), Errno> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    // Asking is much cheaper than removing, which copies the process's credentials.
    let remove = |capability| match capability_is_in_bounding_set(capability)? {
        true => remove_capability_from_bounding_set(capability),
        false => Ok(()),
    };
    match all.filter(|capability| !kept.contains(*capability)).try_for_each(remove) {
        // The first means past the last capability that this kernel has. The second means no
        // CAP_SETPCAP, and then `no_new_privs` still keeps exec from granting any.
        Err(Errno::INVAL | Errno::PERM) => Ok(()),
        outcome => outcome,
    }
}

/// Whether these differ from the caller's effective ids.
pub fn are_other_ids(uid: u32, gid: u32) -> bool {
    (uid, gid) != (geteuid().as_raw(), getegid().as_raw())
}

/// Sets the real, effective and saved ids.
pub fn switch_ids(uid: u32, gid: u32) -> Result<(), Errno> {
    // The kernel reads this id as "leave it unchanged".
    if uid == u32::MAX || gid == u32::MAX {
        return Err(Errno::INVAL);
    }
    let is_change = are_other_ids(uid, gid);
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    set_thread_res_gid(gid, gid, gid)?;
    if is_change {
        // The change may make the child dumpable, while it still has its parent's secrets in memory.
        // Until that is undone, the old saved uid keeps the new user from tracing it.
        set_thread_res_uid(uid, uid, geteuid())?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    set_thread_res_uid(uid, uid, uid)
}

/// Whether kept capabilities go into the ambient set, the only one that survives exec for a user
/// other than root.
#[derive(Clone, Copy)]
pub enum Ambient {
    Raise,
    Clear,
}

/// Drops every capability but `wanted`.
pub fn keep_capabilities(wanted: CapabilitySet, ambient: Ambient) -> Result<(), Errno> {
    let kept = capabilities(None)?.permitted & wanted;
    let inheritable = match ambient {
        Ambient::Raise => kept,
        Ambient::Clear => clear_ambient_capability_set().map(|()| CapabilitySet::empty())?,
    };
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    inheritable.iter().try_for_each(|capability| configure_capability_in_ambient_set(capability, true))
}
