//! Starts the workload's processes, and takes their privileges away first.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use execd_sys::IoContext;
use execd_sys::process::privileges::{
    Ambient, CONTAINER_CAPABILITIES, are_other_ids, keep_capabilities, restore_fd_limit, switch_ids,
    trim_bounding_set,
};
use execd_sys::process::raw::close_fds_except;
use execd_sys::process::terminal::chown_streams;
use execd_sys::process::{
    Credentials, Exec, FILE_CAPABILITIES, FailurePipe, Identity, ProcessSpec, SHARE_MEMORY, Seccomp,
    SpawnError, Tag, map_own_ids, own_ids, start_child,
};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::{setfsgid, setfsuid};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::{Errno, write};
use rustix::process::{
    DumpableBehavior, Gid, WaitId, WaitIdOptions, fchdir, ioctl_tiocsctty, set_dumpable_behavior, setsid,
    waitid,
};
use rustix::thread::{CapabilitySet, capabilities, set_thread_groups};

use super::context::InitContext;
use super::mounting::clone_tree;
use crate::protocol::Setup;

/// What the child reports to have failed at.
const STEP_OTHER: u8 = 0;
const STEP_DIRECTORY: u8 = 1;
const STEP_CGROUP: u8 = 2;

/// Init keeps only what it needs to mount, switch ids and signal. An overlay copies files up with
/// the capabilities of whoever mounted it, hence `MKNOD` and `SETFCAP`. Without `DAC_READ_SEARCH`, a file
/// gets another inode number when it is copied up, which `git clone` takes for an attack.
pub fn drop_unused_capabilities(context: &InitContext) -> io::Result<()> {
    use CapabilitySet as Set;
    let copying = FILE_CAPABILITIES | Set::DAC_READ_SEARCH | Set::MKNOD | Set::SETFCAP;
    let mounting = copying | Set::SYS_ADMIN | Set::SYS_CHROOT;
    let wanted = mounting | Set::SETUID | Set::SETGID | Set::SETPCAP | Set::KILL | Set::SYS_PTRACE;
    let for_workload = if context.is_container { CONTAINER_CAPABILITIES } else { Set::empty() };
    Ok(keep_capabilities(wanted | for_workload, Ambient::Clear)?)
}

/// Whether init has no children, in which case the sandbox has no other process.
fn is_childless() -> bool {
    let any_child = WaitIdOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    matches!(waitid(WaitId::All, peek | any_child), Err(Errno::CHILD))
}

pub struct Workload {
    /// Who a process is unless its spec names another user.
    user: Credentials,
    pub is_container: bool,
    /// What root has, and the most that any process can gain.
    root_capabilities: CapabilitySet,
    /// A writable `/proc`, if each process needs a user namespace to get its ids from.
    mapping_proc: Option<OwnedFd>,
    procs_files: Vec<OwnedFd>,
    /// Whether `/sys/fs/cgroup` begins at the cgroups that those files join.
    shows_own_cgroups: bool,
    seccomp: Seccomp,
    fd_limit: Option<u64>,
}

impl Workload {
    pub fn new(
        setup: &Setup,
        context: &InitContext,
        proc: &OwnedFd,
        procs_files: Vec<OwnedFd>,
        shows_own_cgroups: bool,
    ) -> io::Result<Self> {
        let config = &setup.config;
        if config.container != context.is_container {
            return Err(io::Error::other("the sandbox was started by the isolator of another profile"));
        }
        let Identity { uid, gid, mapped } = config.identity;
        // The processes of a container share init's user namespace if they can, so that one can trace another.
        let shares_namespace = !context.in_user_namespace || config.container && has_ids(uid, gid)?;
        let mapping_proc = if mapped || !shares_namespace { Some(clone_tree(proc, false)?) } else { None };
        let root_capabilities = match (config.container, config.share_net) {
            (false, _) => FILE_CAPABILITIES,
            // A raw socket would read the host's traffic.
            (true, true) => CONTAINER_CAPABILITIES - CapabilitySet::NET_RAW,
            (true, false) => CONTAINER_CAPABILITIES,
        };
        let groups = if config.container { config.groups.clone() } else { Vec::new() };
        Ok(Self {
            user: Credentials { uid, gid, groups },
            is_container: config.container,
            root_capabilities,
            mapping_proc,
            procs_files,
            shows_own_cgroups,
            seccomp: setup.seccomp.clone(),
            fd_limit: setup.fd_limit,
        })
    }

    /// The uid and gid that the workload has in init's view.
    pub fn owner(&self) -> (u32, u32) {
        self.outer_ids(&self.user)
    }

    fn outer_ids(&self, user: &Credentials) -> (u32, u32) {
        match self.mapping_proc {
            Some(_) => own_ids(),
            None => (user.uid, user.gid),
        }
    }

    /// Runs `inspect` with the right to read the workload's `/proc` entries. Containers seldom
    /// grant `CAP_SYS_PTRACE`; having the workload's own ids does as well.
    pub fn as_inspector<T>(&self, inspect: impl FnOnce() -> T) -> T {
        // A container's processes have any ids, and a change of init's own would cost it `CAP_DAC_OVERRIDE`.
        if self.is_container && has_capability(CapabilitySet::SYS_PTRACE) {
            return inspect();
        }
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

    pub fn spawn(&self, mut spec: ProcessSpec) -> Result<i32, SpawnError> {
        let user = spec.user.take().unwrap_or_else(|| self.user.clone());
        let Credentials { uid, gid, .. } = user;
        let started = self.check_user(&user).and_then(|()| self.start(&mut spec, &user));
        let error = match started {
            Ok(Ok(pid)) => return Ok(pid),
            Ok(Err((STEP_DIRECTORY, error))) => {
                return Err(SpawnError::Directory(spec.cwd.unwrap_or_default(), error));
            }
            Ok(Err((STEP_CGROUP, error))) => return Ok(Err(error).context("join the session's cgroup")?),
            Ok(Err((_, error))) | Err(error) => error,
        };
        Ok(Err(error).context(format_args!("start {:?} as uid {uid} and gid {gid}", spec.program))?)
    }

    fn check_user(&self, user: &Credentials) -> io::Result<()> {
        if self.is_container || (user.uid, user.gid) == (self.user.uid, self.user.gid) {
            return Ok(());
        }
        Err(io::Error::other("only a session with the container profile has other users"))
    }

    /// The inner error is the child's, with the step that failed.
    fn start(&self, spec: &mut ProcessSpec, user: &Credentials) -> io::Result<Result<i32, (u8, io::Error)>> {
        chown_streams(&spec.fds, self.outer_ids(user).0)?;
        let has_terminal = spec.has_terminal();
        let cwd = spec.cwd.as_ref().map(|cwd| CString::new(cwd.as_os_str().as_bytes())).transpose()?;
        let groups = user.groups.iter().filter(|_| self.is_container);
        let groups: Vec<_> = groups.copied().map(Gid::from_raw_unchecked).collect();
        let exec = Exec::new(&spec.locate()?, spec)?;
        let terminal = has_terminal.then(|| exec.standard_input());
        let failures = FailurePipe::new()?;
        let mut needed: Vec<_> = exec.needed_fds().chain([failures.needed_fd()]).collect();
        needed.extend(self.mapping_proc.as_ref().map(AsRawFd::as_raw_fd));
        needed.sort_unstable();
        #[allow(unsafe_code)]
        let mut child = || {
            if let Err(errno) = self.procs_files.iter().try_for_each(|file| write(file, b"0").map(drop)) {
                return failures.send(STEP_CGROUP, errno);
            }
            // The workload may have made the program a link through `/proc/self/fd`, and exec closes fds
            // only after it has followed that. Some of init's lead to the host's files.
            // SAFETY: this is the child, and `needed` has every fd that it uses from here on.
            if let Err(errno) = unsafe { close_fds_except(&needed) } {
                return failures.send(STEP_OTHER, errno);
            }
            let confined =
                self.confine(user, &groups).and_then(|()| Ok(terminal.map_or(Ok(()), ioctl_tiocsctty)?));
            if let Err(error) = confined {
                return failures.send(STEP_OTHER, Errno::from_io_error(&error).unwrap_or(Errno::INVAL));
            }
            // After the change of ids, so that the user's own permissions decide.
            if let Some(Err(errno)) = cwd.as_deref().map(enter_directory) {
                return failures.send(STEP_DIRECTORY, errno);
            }
            // SAFETY: this is the child, and the one fd that it uses afterwards, the failure pipe,
            // is at `FIRST_PRIVATE_FD` or above.
            failures.send(STEP_OTHER, unsafe { exec.run() });
        };
        // The child takes the workload's ids before its exec, so it may have init's own memory
        // only while no workload exists that could reach into it.
        let flags = if is_childless() { SHARE_MEMORY } else { CloneFlags::empty() };
        #[allow(unsafe_code)]
        // SAFETY: init has one thread and no signal handler.
        let pid = unsafe { start_child(flags, &mut child) }?;
        // The child's change of ids resets this for the memory that it shared.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        Ok(failures.receive().map_or(Ok(pid.as_raw_pid()), Err))
    }

    /// Runs in the child. Each step needs a privilege that a later one takes away.
    fn confine(&self, user: &Credentials, groups: &[Gid]) -> io::Result<()> {
        let Credentials { uid, gid, .. } = *user;
        if self.shows_own_cgroups {
            unshare(CloneFlags::CLONE_NEWCGROUP)?;
        }
        // Its own session: no controlling terminal, and `kill 0` reaches only its own.
        setsid()?;
        SigSet::empty().thread_set_mask()?;
        restore_fd_limit(self.fd_limit)?;

        let (outer_uid, outer_gid) = self.outer_ids(user);
        // In a namespace of its own, a process has no group but its one gid.
        let grouped = set_thread_groups(if self.mapping_proc.is_some() { &[] } else { groups });
        if let Some(proc) = &self.mapping_proc {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            map_own_ids(proc, (uid, outer_uid), (gid, outer_gid))?;
        } else if are_other_ids(uid, gid) {
            grouped?;
        }

        let kept = if uid == 0 { self.root_capabilities } else { CapabilitySet::empty() };
        if self.is_container {
            // Without `no_new_privs`, only the bounding set keeps root from regaining everything at exec.
            if !has_capability(CapabilitySet::SETPCAP) {
                return Err(Errno::PERM.into());
            }
            trim_bounding_set(self.root_capabilities)?;
            Tag::mark_outside_runs()?;
            // Likewise, the filter can be loaded only with `CAP_SYS_ADMIN`.
            self.seccomp.apply()?;
            switch_ids(uid, gid)?;
            return Ok(keep_capabilities(kept, Ambient::Clear)?);
        }
        trim_bounding_set(kept)?;
        switch_ids(uid, gid)?;
        keep_capabilities(kept, Ambient::Clear)?;
        // Last, because it forbids calls that the steps above make.
        Ok(self.seccomp.apply()?)
    }
}

/// Whether init's user namespace has these ids. It has more than init's own only with subordinate ids.
fn has_ids(uid: u32, gid: u32) -> io::Result<bool> {
    Ok(!are_other_ids(uid, gid) || std::fs::read_to_string("/proc/self/uid_map")?.lines().count() > 1)
}

fn has_capability(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

/// The child may still have a writable `/proc`, so a path through `/proc/self/fd` must not be followed.
fn enter_directory(path: &CStr) -> Result<(), Errno> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fchdir(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
}
