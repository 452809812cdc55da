//! What happens between fork and exec.
//!
//! The child shares the daemon's memory until exec, as in `posix_spawn`, so a start costs the same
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
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Gid, Pid, WaitOptions, chdir, dumpable_behavior, getpid, ioctl_tiocsctty, setpgid,
    setsid, waitpid,
};
use rustix::thread::set_thread_groups;

use super::Role;
use super::hardening::Hardening;
use super::landlock::Ruleset;
use super::reaper::{Claim, Starting};
use super::watchdog::Watchdog;
use crate::error::IoContext;
use crate::process::exec::{Exec, FailurePipe, SHARE_MEMORY, start_child_noting_pid};
use crate::process::executor::SpawnError;
use crate::process::identity::own_ids;
use crate::process::oom::WorkloadScore;
use crate::process::privileges::{are_other_ids, restore_fd_limit, switch_ids};
use crate::process::raw::default_signal_dispositions;
use crate::process::spec::ProcessSpec;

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
    /// The uid, the gid and the supplementary groups.
    user: Option<(u32, u32, Vec<Gid>)>,
    watchdog: Option<&'static Watchdog>,
    has_terminal: bool,
    fd_limit: Option<u64>,
    role: Role,
    /// The entrypoint has none, since its end is the daemon's.
    oom_score: Option<&'static WorkloadScore>,
    hardening: Option<&'static Hardening>,
    ruleset: Option<Ruleset>,
}

impl Plan {
    fn new(
        file: &Path,
        spec: &mut ProcessSpec,
        role: Role,
        watchdog: Option<&'static Watchdog>,
    ) -> io::Result<Self> {
        Ok(Self {
            // Before `exec`, which takes the fds.
            has_terminal: spec.has_terminal(),
            exec: Exec::new(file, spec)?,
            cwd: spec.cwd.as_ref().map(|cwd| CString::new(cwd.as_os_str().as_bytes())).transpose()?,
            user: spec.user.as_ref().map(|user| {
                (user.uid, user.gid, user.groups.iter().copied().map(Gid::from_raw_unchecked).collect())
            }),
            watchdog,
            role,
            oom_score: (role == Role::User).then(WorkloadScore::get),
            hardening: Hardening::get(),
            ruleset: Hardening::get().map_or(Ok(None), Hardening::ruleset)?,
            fd_limit: crate::fd::raise_fd_limit(),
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

    /// Leaves behind the daemon's signal handling, fds, session and limit.
    fn detach(&self) -> Result<(), Errno> {
        default_signal_dispositions();
        // Sets CLOEXEC on the fds that the daemon inherited. Its own have it. This fails before Linux 5.11.
        // SAFETY: it only sets a flag, in the child's own copy of the fd table.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        if self.role == Role::Entrypoint {
            setpgid(None, None)?;
        } else {
            setsid()?;
        }
        let _ = self.oom_score.map(WorkloadScore::apply_to_self);
        // After `setsid`, since the watchdog kills the whole session of a marked process.
        if let Some(watchdog) = self.watchdog {
            watchdog.mark_caller();
        }
        if self.role == Role::Entrypoint {
            // Under `docker run -it`, it must be in the foreground to read the terminal.
            let _ = rustix::termios::tcsetpgrp(self.exec.standard_input(), getpid());
        } else if self.has_terminal {
            ioctl_tiocsctty(self.exec.standard_input())?;
        }
        // Before the limit and the seccomp filter, either of which could forbid it.
        // SAFETY: this is the child, and the fds that it uses later, the ruleset and the pipe
        // for its failure, are at `FIRST_PRIVATE_FD` or above.
        unsafe { self.exec.place_fds() }?;
        restore_fd_limit(self.fd_limit)
    }

    fn drop_privileges(&self) -> Result<(), Errno> {
        self.hardening.map(Hardening::before_identity).transpose()?;
        if let Some((uid, gid, groups)) = &self.user {
            set_thread_groups(groups)?;
            switch_ids(*uid, *gid)?;
        }
        self.hardening.map_or(Ok(()), |hardening| hardening.after_identity(self.ruleset.as_ref()))
    }
}

/// Returns once the child runs `file`. The caller must reap it.
pub fn spawn(
    file: &Path,
    mut spec: ProcessSpec,
    role: Role,
    watchdog: Option<&'static Watchdog>,
) -> Result<(Pid, Claim), SpawnError> {
    let starting = format!("start {file:?}");
    let plan = Plan::new(file, &mut spec, role, watchdog).context(&starting)?;
    let failures = FailurePipe::new().context(&starting)?;
    let mut child = || {
        let Err((step, errno)) = plan.enter();
        failures.send(step as u8, errno);
    };
    let changes_ids = spec.user.as_ref().is_some_and(|user| are_other_ids(user.uid, user.gid));
    let flags = if changes_ids { CloneFlags::empty() } else { SHARE_MEMORY };
    let start = Starting::new();
    // One of the daemon's handlers must not run in the child.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).context(&starting)?;
    // SAFETY: `child` makes only system calls, and unblocks signals only once their handlers are gone.
    let started = unsafe { start_child_noting_pid(flags, start.pid(), &mut child) };
    let _ = mask.thread_set_mask();
    let pid = started.context(&starting)?;
    let claim = start.finish();

    let Some((step, errno)) = failures.receive() else {
        // Until its exec, the child of a daemon that is neither root nor dumpable cannot open its own file.
        if own_ids().0 != 0 && dumpable_behavior() != Ok(DumpableBehavior::Dumpable) {
            let _ = plan.oom_score.map(|score| score.apply_to(pid));
        }
        return Ok((pid, claim));
    };
    let step = STEPS.get(usize::from(step)).copied().unwrap_or(Step::Exec);
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
    let doing = match (step, spec.user) {
        (Step::Directory, _) => {
            return Err(SpawnError::Directory(spec.cwd.unwrap_or_default(), errno));
        }
        (Step::Identity, Some(user)) => format!("switch to uid {} and gid {}", user.uid, user.gid),
        _ => starting,
    };
    Ok(Err(errno).context(doing)?)
}
