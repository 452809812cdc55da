//! Starts the workload's processes, and takes their privileges away first.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid, setgroups, setresgid, setresuid};

use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit, setsid,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, clear_ambient_capability_set, set_capabilities,
};

use super::map_own_ids;
use super::mounting::clone_tree;
use crate::protocol::Setup;
use crate::{Context, Identity, Program, Seccomp, sys};

/// What a root workload keeps.
pub const FILE_WORK: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);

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

#[derive(Clone)]
pub struct Workload {
    identity: Identity,
    /// A writable `/proc`, if each process needs a user namespace to get its ids from.
    mapping_proc: Option<Arc<OwnedFd>>,
    cgroup_doors: Arc<[OwnedFd]>,
    seccomp: Arc<Seccomp>,
    descriptor_limit: Option<u64>,
}

impl Workload {
    pub fn new(
        setup: &Setup,
        in_user_namespace: bool,
        proc: &OwnedFd,
        cgroup_doors: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let identity = setup.base.identity;
        let mapping_proc = if identity.mapped || in_user_namespace {
            Some(Arc::new(clone_tree(proc, false)?))
        } else {
            None
        };
        Ok(Self {
            identity,
            mapping_proc,
            cgroup_doors: cgroup_doors.into(),
            seccomp: Arc::new(setup.seccomp.clone()),
            descriptor_limit: setup.descriptor_limit,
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
        let (name, arguments) =
            program.argv.split_first().ok_or_else(|| io::Error::other("no program was named"))?;
        let mut command = Command::new(name);
        command.args(arguments).env_clear().envs(program.env);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let workload = self.clone();
        let terminal = crate::terminal::hand_over(&program.fd_numbers, &fds, self.owner().0)?;
        #[allow(unsafe_code)]
        // SAFETY: init has one thread, so the forked child inherits no held lock.
        unsafe {
            sys::before_exec(&mut command, program.fd_numbers.into_iter().zip(fds), move || {
                workload.confine()?;
                Ok(terminal.iter().try_for_each(rustix::process::ioctl_tiocsctty)?)
            })
        }?;
        let Identity { uid, gid, .. } = self.identity;
        let child = command.spawn().step(format_args!("start {name:?} as uid {uid} and gid {gid}"))?;
        Ok(child.id().cast_signed())
    }

    /// Runs in the child. Each step needs a privilege that a later one takes away.
    fn confine(&self) -> io::Result<()> {
        let Identity { uid, gid, .. } = self.identity;
        for door in self.cgroup_doors.iter() {
            rustix::io::write(door, b"0")?;
        }
        // Its own session: no controlling terminal, and `kill 0` reaches only its own.
        setsid()?;
        SigSet::empty().thread_set_mask()?;
        setrlimit(
            Resource::Nofile,
            Rlimit { current: self.descriptor_limit, ..getrlimit(Resource::Nofile) },
        )?;

        let (outer_uid, outer_gid) = self.owner();
        let cleared = setgroups(&[]);
        if let Some(proc) = &self.mapping_proc {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            map_own_ids(proc, (uid, outer_uid), (gid, outer_gid))?;
        } else if (uid, gid) != (Uid::effective().as_raw(), Gid::effective().as_raw()) {
            cleared?;
        }

        let kept = if uid == 0 { FILE_WORK } else { CapabilitySet::empty() };
        sys::trim_bounding_set(kept)?;
        setresgid(gid.into(), gid.into(), gid.into())?;
        setresuid(uid.into(), uid.into(), uid.into())?;
        keep_capabilities(kept)?;
        // Last, because it forbids calls that the steps above make.
        Ok(self.seccomp.apply()?)
    }
}
