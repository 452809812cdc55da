//! Starts the workload's processes, and takes their privileges away first.

use std::io;
use std::os::fd::OwnedFd;

use execd_sys::IoContext;
use execd_sys::process::privileges::{
    Ambient, are_other_ids, keep_capabilities, restore_fd_limit, switch_ids, trim_bounding_set,
};
use execd_sys::process::terminal::chown_streams;
use execd_sys::process::{
    Exec, FILE_CAPABILITIES, FailurePipe, Identity, ProcessSpec, SHARE_MEMORY, Seccomp, map_own_ids, own_ids,
    start_child,
};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::{setfsgid, setfsuid};
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, WaitId, WaitIdOptions, ioctl_tiocsctty, set_dumpable_behavior, setsid, waitid,
};
use rustix::thread::{CapabilitySet, set_thread_groups};

use super::mounting::clone_tree;
use crate::protocol::Setup;

/// Init keeps only what it needs to mount, switch ids and signal. An overlay copies files up with
/// the capabilities of whoever mounted it, hence `MKNOD` and `SETFCAP`.
pub fn drop_unused_capabilities() -> io::Result<()> {
    use CapabilitySet as Set;
    let mounting = FILE_CAPABILITIES | Set::SYS_ADMIN | Set::SYS_CHROOT | Set::MKNOD | Set::SETFCAP;
    let wanted = mounting | Set::SETUID | Set::SETGID | Set::SETPCAP | Set::KILL | Set::SYS_PTRACE;
    Ok(keep_capabilities(wanted, Ambient::Clear)?)
}

/// Whether init has no children, in which case the sandbox has no other process.
fn is_childless() -> bool {
    let any_child = WaitIdOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    matches!(waitid(WaitId::All, peek | any_child), Err(Errno::CHILD))
}

pub struct Workload {
    identity: Identity,
    /// A writable `/proc`, if each process needs a user namespace to get its ids from.
    mapping_proc: Option<OwnedFd>,
    procs_files: Vec<OwnedFd>,
    seccomp: Seccomp,
    fd_limit: Option<u64>,
}

impl Workload {
    pub fn new(
        setup: &Setup,
        in_user_namespace: bool,
        proc: &OwnedFd,
        procs_files: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let identity = setup.config.identity;
        let mapping_proc =
            if identity.mapped || in_user_namespace { Some(clone_tree(proc, false)?) } else { None };
        Ok(Self {
            identity,
            mapping_proc,
            procs_files,
            seccomp: setup.seccomp.clone(),
            fd_limit: setup.fd_limit,
        })
    }

    /// The uid and gid that the workload has in init's view.
    pub fn owner(&self) -> (u32, u32) {
        match self.mapping_proc {
            Some(_) => own_ids(),
            None => (self.identity.uid, self.identity.gid),
        }
    }

    /// Runs `inspect` with the right to read the workload's `/proc` entries. Containers seldom
    /// grant `CAP_SYS_PTRACE`; having the workload's own ids does as well.
    pub fn as_inspector<T>(&self, inspect: impl FnOnce() -> T) -> T {
        let (uid, gid) = self.owner();
        let own_gid = setfsgid(gid.into());
        let own_uid = setfsuid(uid.into());
        let result = inspect();
        setfsuid(own_uid);
        setfsgid(own_gid);
        // Changing ids resets this to the system's default.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        result
    }

    pub fn spawn(&self, mut spec: ProcessSpec) -> io::Result<i32> {
        let Identity { uid, gid, .. } = self.identity;
        self.start(&mut spec).context(format_args!("start {:?} as uid {uid} and gid {gid}", spec.program))
    }

    fn start(&self, spec: &mut ProcessSpec) -> io::Result<i32> {
        chown_streams(&spec.fds, self.owner().0)?;
        let has_terminal = spec.has_terminal();
        let exec = Exec::new(&spec.locate()?, spec)?;
        let terminal = has_terminal.then(|| exec.standard_input());
        let failures = FailurePipe::new()?;
        #[allow(unsafe_code)]
        let mut child = || {
            let confined = self.confine().and_then(|()| Ok(terminal.map_or(Ok(()), ioctl_tiocsctty)?));
            let errno = match confined {
                // SAFETY: this is the child, and the one fd that it uses afterwards, the failure pipe,
                // is at `FIRST_PRIVATE_FD` or above.
                Ok(()) => unsafe { exec.run() },
                Err(error) => Errno::from_io_error(&error).unwrap_or(Errno::INVAL),
            };
            failures.send(0, errno);
        };
        // The child takes the workload's ids before its exec, so it may have init's own memory
        // only while no workload exists that could reach into it.
        let flags = if is_childless() { SHARE_MEMORY } else { CloneFlags::empty() };
        #[allow(unsafe_code)]
        // SAFETY: init has one thread and no signal handler.
        let pid = unsafe { start_child(flags, &mut child) }?;
        // The child's change of ids resets this for the memory that it shared.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        failures.receive().map_or(Ok(pid.as_raw_pid()), |(_, error)| Err(error))
    }

    /// Runs in the child. Each step needs a privilege that a later one takes away.
    fn confine(&self) -> io::Result<()> {
        let Identity { uid, gid, .. } = self.identity;
        for procs_file in &self.procs_files {
            rustix::io::write(procs_file, b"0")?;
        }
        // Its own session: no controlling terminal, and `kill 0` reaches only its own.
        setsid()?;
        SigSet::empty().thread_set_mask()?;
        restore_fd_limit(self.fd_limit)?;

        let (outer_uid, outer_gid) = self.owner();
        let cleared = set_thread_groups(&[]);
        if let Some(proc) = &self.mapping_proc {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            map_own_ids(proc, (uid, outer_uid), (gid, outer_gid))?;
        } else if are_other_ids(uid, gid) {
            cleared?;
        }

        let kept = if uid == 0 { FILE_CAPABILITIES } else { CapabilitySet::empty() };
        trim_bounding_set(kept)?;
        switch_ids(uid, gid)?;
        keep_capabilities(kept, Ambient::Clear)?;
        // Last, because it forbids calls that the steps above make.
        Ok(self.seccomp.apply()?)
    }
}
