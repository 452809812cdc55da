//! Starts the workload's processes, and takes their privileges away first.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::process::raw::trim_bounding_set;
use execd_sys::process::{
    BORROW_MEMORY, Exec, FILE_WORK, Identity, PARKING, Seccomp, locate, map_own_ids, start_child,
};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid, setgroups, setresgid, setresuid};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, WaitId, WaitIdOptions, getrlimit, ioctl_tiocsctty,
    set_dumpable_behavior, setrlimit, setsid, waitid,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, clear_ambient_capability_set, set_capabilities,
};

use super::mounting::clone_tree;
use crate::protocol::{Program, Setup};

/// Keeps what mounting, switching identity and signalling take. An overlay copies files up with
/// the capabilities of whoever mounted it, hence `MKNOD` and `SETFCAP`.
pub fn shed_unused_capabilities() -> io::Result<()> {
    use CapabilitySet as Set;
    let mounting = FILE_WORK | Set::SYS_ADMIN | Set::SYS_CHROOT | Set::MKNOD | Set::SETFCAP;
    keep_capabilities(mounting | Set::SETUID | Set::SETGID | Set::SETPCAP | Set::KILL | Set::SYS_PTRACE)
}

fn keep_capabilities(wanted: CapabilitySet) -> io::Result<()> {
    let kept = capabilities(None)?.permitted & wanted;
    clear_ambient_capability_set()?;
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

/// Every process of the sandbox descends from init, so none exists then.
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
        let identity = setup.base.identity;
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
            Some(_) => (Uid::effective().as_raw(), Gid::effective().as_raw()),
            None => (self.identity.uid, self.identity.gid),
        }
    }

    /// Runs `inspect` with the right to read the workload's `/proc` entries. Containers seldom
    /// grant `CAP_SYS_PTRACE`; having the workload's own ids does as well.
    pub fn as_inspector<T>(&self, inspect: impl FnOnce() -> T) -> T {
        let (uid, gid) = self.owner();
        let (own_gid, own_uid) = (setfsgid(gid.into()), setfsuid(uid.into()));
        let result = inspect();
        setfsuid(own_uid);
        setfsgid(own_gid);
        // Changing ids resets this to the system's default.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        result
    }

    pub fn spawn(&self, program: Program, fds: Vec<OwnedFd>) -> io::Result<i32> {
        let name = program.argv.first().ok_or_else(|| io::Error::other("no program was named"))?;
        let Identity { uid, gid, .. } = self.identity;
        self.start(name.as_ref(), &program, fds)
            .context(format_args!("start {name:?} as uid {uid} and gid {gid}"))
    }

    fn start(&self, name: &Path, program: &Program, fds: Vec<OwnedFd>) -> io::Result<i32> {
        let terminal = execd_sys::process::terminal::hand_over(&program.fd_numbers, &fds, self.owner().0)?;
        let env = || program.env.iter().map(|(name, value)| (name, value));
        let file = locate(name, env().find(|(name, _)| *name == "PATH").map(|(_, path)| path))?;
        let exec =
            Exec::new(&file, &program.argv, env(), program.fd_numbers.iter().copied().zip(fds).collect())?;
        let (failures, low_end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let failures_end = fcntl_dupfd_cloexec(low_end, PARKING)?;
        #[allow(unsafe_code)]
        let mut child = || {
            let confined = self.confine().and_then(|()| Ok(terminal.iter().try_for_each(ioctl_tiocsctty)?));
            let errno = match confined {
                // SAFETY: this is the child, and the one descriptor that it uses afterwards is parked.
                Ok(()) => unsafe { exec.run() },
                Err(error) => Errno::from_io_error(&error).unwrap_or(Errno::INVAL),
            };
            let _ = rustix::io::write(&failures_end, &errno.raw_os_error().to_ne_bytes());
        };
        // The child takes the workload's ids before its exec, so it may have init's own memory
        // only while no workload exists that could reach into it.
        let flags = if is_childless() { BORROW_MEMORY } else { CloneFlags::empty() };
        #[allow(unsafe_code)]
        // SAFETY: init has one thread and no signal handler.
        let pid = unsafe { start_child(flags, &mut child) }?;
        // The child's change of ids resets this for the memory that it borrowed.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let mut errno = [0; 4];
        match rustix::io::read(failures, &mut errno) {
            Ok(4) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
            _ => Ok(pid.as_raw_pid()),
        }
    }

    /// Runs in the child. Each step needs a privilege that a later one takes away.
    fn confine(&self) -> io::Result<()> {
        let Identity { uid, gid, .. } = self.identity;
        for door in &self.procs_files {
            rustix::io::write(door, b"0")?;
        }
        // Its own session: no controlling terminal, and `kill 0` reaches only its own.
        setsid()?;
        SigSet::empty().thread_set_mask()?;
        setrlimit(Resource::Nofile, Rlimit { current: self.fd_limit, ..getrlimit(Resource::Nofile) })?;

        let (outer_uid, outer_gid) = self.owner();
        let cleared = setgroups(&[]);
        if let Some(proc) = &self.mapping_proc {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            map_own_ids(proc, (uid, outer_uid), (gid, outer_gid))?;
        } else if (uid, gid) != (Uid::effective().as_raw(), Gid::effective().as_raw()) {
            cleared?;
        }

        let kept = if uid == 0 { FILE_WORK } else { CapabilitySet::empty() };
        trim_bounding_set(kept)?;
        setresgid(gid.into(), gid.into(), gid.into())?;
        setresuid(uid.into(), uid.into(), uid.into())?;
        keep_capabilities(kept)?;
        // Last, because it forbids calls that the steps above make.
        Ok(self.seccomp.apply()?)
    }
}
