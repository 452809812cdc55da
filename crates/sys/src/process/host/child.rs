//! What happens between fork and exec.
//!
//! The child borrows the daemon's memory until exec, as in `posix_spawn`, so a start costs the same
//! however large the daemon is. It may therefore make only plain system calls: no allocation, no
//! lock, no panic, and none of libc's `setuid` family, which would signal the daemon's threads.
//!
//! A child that changes its ids gets a copy instead. In shared memory the change would reset the
//! daemon's dumpable flag, and give another user a process that can write to the daemon.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    DumpableBehavior, Gid, Pid, Resource, Rlimit, Uid, WaitOptions, chdir, getegid, geteuid, getpid,
    getrlimit, ioctl_tiocsctty, set_dumpable_behavior, setpgid, setrlimit, setsid, waitpid,
};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::hardening::Hardening;
use super::landlock::Ruleset;
use super::reaper::{Claim, Starting};
use super::watchdog::Watchdog;
use super::{HostProgram, LaunchError};
use crate::error::IoContext;
use crate::process::exec::{BORROW_MEMORY, Exec, PARKING, start_child_noting_pid};
use crate::process::raw::default_signal_dispositions;

/// Where the child failed.
#[derive(Clone, Copy)]
enum Step {
    Setup,
    Identity,
    Directory,
    Exec,
}

/// In the order of the enum, whose number the child sends.
const STEPS: [Step; 4] = [Step::Setup, Step::Identity, Step::Directory, Step::Exec];

/// All that the child needs, made ready by the parent.
struct Plan {
    exec: Exec,
    cwd: Option<CString>,
    user: Option<(Uid, Gid, Vec<Gid>)>,
    changes_ids: bool,
    watchdog: Option<&'static Watchdog>,
    controlling_terminal: bool,
    fd_limit: Rlimit,
    is_entrypoint: bool,
    floor: Option<&'static Hardening>,
    ruleset: Option<Ruleset>,
}

impl Plan {
    fn new(file: &Path, program: &mut HostProgram, watchdog: Option<&'static Watchdog>) -> io::Result<Self> {
        // The kernel reads this id as "leave it unchanged".
        if program.user.as_ref().is_some_and(|user| user.uid == u32::MAX || user.gid == u32::MAX) {
            return Err(Errno::INVAL.into());
        }
        Ok(Self {
            exec: Exec::new(file, &program.argv, program.env.iter(), std::mem::take(&mut program.fds))?,
            cwd: program.cwd.as_ref().map(|cwd| CString::new(cwd.as_os_str().as_bytes())).transpose()?,
            user: program.user.as_ref().map(|user| {
                let groups = user.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
                (Uid::from_raw(user.uid), Gid::from_raw(user.gid), groups)
            }),
            changes_ids: program
                .user
                .as_ref()
                .is_some_and(|user| (user.uid, user.gid) != (geteuid().as_raw(), getegid().as_raw())),
            watchdog,
            controlling_terminal: program.controlling_terminal,
            is_entrypoint: program.is_entrypoint,
            floor: Hardening::get(),
            ruleset: Hardening::get().map_or(Ok(None), Hardening::ruleset)?,
            fd_limit: Rlimit { current: crate::fd::raise_fd_limit(), ..getrlimit(Resource::Nofile) },
        })
    }

    /// Runs in the child, with every signal blocked. Returns only on failure.
    fn enter(&self) -> Result<Infallible, (Step, Errno)> {
        self.detach().map_err(|errno| (Step::Setup, errno))?;
        self.drop_privileges().map_err(|errno| (Step::Identity, errno))?;
        // After the switch, so that the user's own permissions decide.
        self.cwd.as_deref().map(chdir).transpose().map_err(|errno| (Step::Directory, errno))?;
        let _ = SigSet::empty().thread_set_mask();
        Err((Step::Exec, self.exec.become_program()))
    }

    /// Leaves behind the daemon's signal handling, descriptors, session and limit.
    fn detach(&self) -> Result<(), Errno> {
        default_signal_dispositions();
        // For those that the daemon inherited; its own have the flag. This fails before Linux 5.11.
        // SAFETY: it only sets a flag, in the child's own copy of the descriptor table.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        if self.is_entrypoint {
            setpgid(None, None)?;
        } else {
            setsid()?;
        }
        // After `setsid`, since the watchdog kills the whole session of a marked process.
        if let Some(watchdog) = self.watchdog {
            watchdog.mark_caller();
        }
        if self.controlling_terminal {
            ioctl_tiocsctty(self.exec.standard_input())?;
        } else if self.is_entrypoint {
            // Under `docker run -it`, it must be in the foreground to read the terminal.
            let _ = rustix::termios::tcsetpgrp(self.exec.standard_input(), getpid());
        }
        // Before the limit and the seccomp filter, either of which could forbid it.
        // SAFETY: this is the child, and the descriptors that it uses later, the ruleset and the pipe
        // for its failure, are parked.
        unsafe { self.exec.place_fds() }?;
        setrlimit(Resource::Nofile, self.fd_limit)
    }

    fn drop_privileges(&self) -> Result<(), Errno> {
        self.floor.map(Hardening::before_identity).transpose()?;
        if let Some((uid, gid, groups)) = &self.user {
            set_thread_groups(groups)?;
            set_thread_res_gid(*gid, *gid, *gid)?;
            if self.changes_ids {
                // The change may make this copy of the daemon's memory dumpable. Until that is undone,
                // the old saved uid keeps the user from tracing it.
                set_thread_res_uid(*uid, *uid, geteuid())?;
                set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            }
            set_thread_res_uid(*uid, *uid, *uid)?;
        }
        self.floor.map_or(Ok(()), |floor| floor.after_identity(self.ruleset.as_ref()))
    }
}

/// Returns once the child runs `file`. The caller must reap it.
pub fn spawn(
    file: &Path,
    mut program: HostProgram,
    watchdog: Option<&'static Watchdog>,
) -> Result<(Pid, Claim), LaunchError> {
    let starting = format!("start {file:?}");
    let plan = Plan::new(file, &mut program, watchdog).context(&starting)?;
    let (failures, low_end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).context(&starting)?;
    let failures_end = fcntl_dupfd_cloexec(low_end, PARKING).context(&starting)?;
    let mut child = || {
        let Err((step, errno)) = plan.enter();
        let [a, b, c, d] = errno.raw_os_error().to_ne_bytes();
        let _ = rustix::io::write(&failures_end, &[step as u8, a, b, c, d]);
    };
    let flags = if plan.changes_ids { CloneFlags::empty() } else { BORROW_MEMORY };
    let start = Starting::new();
    // One of the daemon's handlers must not run in the child.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).context(&starting)?;
    // SAFETY: `child` makes only system calls, and unblocks signals only once their handlers are gone.
    let started = unsafe { start_child_noting_pid(flags, start.pid(), &mut child) };
    let _ = mask.thread_set_mask();
    let pid = started.context(&starting)?;
    let claim = start.finish();

    let mut failure = [0; 5];
    if rustix::io::read(failures, &mut failure) != Ok(failure.len()) {
        return Ok((pid, claim));
    }
    let [step, errno @ ..] = failure;
    let step = STEPS.get(usize::from(step)).copied().unwrap_or(Step::Exec);
    let errno = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
    let doing = match (step, program.user) {
        (Step::Directory, _) => {
            return Err(LaunchError::Directory(program.cwd.unwrap_or_default(), errno));
        }
        (Step::Identity, Some(user)) => format!("switch to uid {} and gid {}", user.uid, user.gid),
        _ => starting,
    };
    Ok(Err(errno).context(doing)?)
}
