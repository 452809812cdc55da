//! What happens between fork and exec.
//!
//! The child borrows the daemon's memory until exec, as in `posix_spawn`, so a start costs the same
//! however large the daemon is. It may therefore make only plain system calls: no allocation, no
//! lock, no panic, and none of libc's `setuid` family, which would signal the daemon's threads.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{
    Gid, Pid, Resource, Rlimit, Uid, WaitOptions, chdir, getpid, getrlimit, ioctl_tiocsctty, setpgid,
    setrlimit, setsid, waitpid,
};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::floor::Floor;
use super::landlock::Ruleset;
use super::{HostProgram, LaunchError};
use crate::Context;
use crate::sys::{default_signal_dispositions, last_errno};

const STACK_BYTES: usize = 64 << 10;
/// Above every target, so that placing one descriptor cannot overwrite another.
const PARKING: RawFd = 64;

/// Where the child failed.
#[derive(Clone, Copy)]
enum Step {
    Setup,
    Identity,
    Directory,
    Exec,
}

/// Strings as `execve` takes them.
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(texts: impl Iterator<Item = Vec<u8>>) -> io::Result<Self> {
        let owned = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = owned.iter().map(|text| text.as_ptr()).chain([null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }
}

/// All that the child needs, made ready by the parent.
struct Plan {
    file: CString,
    argv: Strings,
    env: Strings,
    cwd: Option<CString>,
    user: Option<(Uid, Gid, Vec<Gid>)>,
    fds: Vec<(RawFd, OwnedFd)>,
    controlling_terminal: bool,
    descriptor_limit: Rlimit,
    is_entrypoint: bool,
    floor: Option<&'static Floor>,
    ruleset: Option<Ruleset>,
}

impl Plan {
    fn new(file: &Path, program: &mut HostProgram) -> io::Result<Self> {
        let mut fds = std::mem::take(&mut program.fds);
        for stream in 0..=2 {
            if fds.iter().all(|(number, _)| *number != stream) {
                fds.push((stream, std::fs::File::options().read(true).write(true).open("/dev/null")?.into()));
            }
        }
        for (_, fd) in &mut fds {
            *fd = fcntl_dupfd_cloexec(&fd, PARKING)?;
        }
        // The kernel reads this id as "leave it unchanged".
        if program.user.as_ref().is_some_and(|user| user.uid == u32::MAX || user.gid == u32::MAX) {
            return Err(Errno::INVAL.into());
        }
        let path = |path: &Path| CString::new(path.as_os_str().as_bytes());
        let entries =
            program.env.iter().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
        Ok(Self {
            file: path(file)?,
            argv: Strings::new(program.argv.iter().map(|word| word.as_bytes().into()))?,
            env: Strings::new(entries)?,
            cwd: program.cwd.as_deref().map(path).transpose()?,
            user: program.user.as_ref().map(|user| {
                let groups = user.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
                (Uid::from_raw(user.uid), Gid::from_raw(user.gid), groups)
            }),
            fds,
            controlling_terminal: program.controlling_terminal,
            is_entrypoint: program.is_entrypoint,
            floor: Floor::get(),
            ruleset: Floor::get().map_or(Ok(None), Floor::ruleset)?,
            descriptor_limit: Rlimit {
                current: crate::raise_descriptor_limit(),
                ..getrlimit(Resource::Nofile)
            },
        })
    }

    /// Runs in the child, with every signal blocked. Returns only on failure.
    fn enter(&self) -> Result<Infallible, (Step, Errno)> {
        self.detach().map_err(|errno| (Step::Setup, errno))?;
        self.drop_privileges().map_err(|errno| (Step::Identity, errno))?;
        // After the switch, so that the user's own permissions decide.
        self.cwd.as_deref().map(chdir).transpose().map_err(|errno| (Step::Directory, errno))?;
        let _ = SigSet::empty().thread_set_mask();
        // SAFETY: both lists end in a null pointer, and their strings live as long as `self`.
        unsafe { libc::execve(self.file.as_ptr(), self.argv.pointers.as_ptr(), self.env.pointers.as_ptr()) };
        Err((Step::Exec, last_errno()))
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
        for (number, fd) in &self.fds {
            // SAFETY: exec or exit follows, so nothing will use a descriptor that this replaces.
            if unsafe { libc::dup2(fd.as_raw_fd(), *number) } < 0 {
                return Err(last_errno());
            }
            if *number == 0 && self.controlling_terminal {
                ioctl_tiocsctty(fd)?;
            } else if *number == 0 && self.is_entrypoint {
                // Under `docker run -it`, it must be in the foreground to read the terminal.
                let _ = rustix::termios::tcsetpgrp(fd, getpid());
            }
        }
        setrlimit(Resource::Nofile, self.descriptor_limit)
    }

    fn drop_privileges(&self) -> Result<(), Errno> {
        self.floor.map(Floor::before_identity).transpose()?;
        if let Some((uid, gid, groups)) = &self.user {
            set_thread_groups(groups)?;
            set_thread_res_gid(*gid, *gid, *gid)?;
            set_thread_res_uid(*uid, *uid, *uid)?;
        }
        self.floor.map_or(Ok(()), |floor| floor.after_identity(self.ruleset.as_ref()))
    }
}

/// Returns once the child runs `file`. The caller must reap it.
pub fn spawn(file: &Path, mut program: HostProgram) -> Result<Pid, LaunchError> {
    let starting = format!("start {file:?}");
    let plan = Plan::new(file, &mut program).step(&starting)?;
    let (mut stack, mut failure) = (vec![0; STACK_BYTES], None);
    let in_child = Box::new(|| {
        failure = plan.enter().err();
        127
    });
    // One of the daemon's handlers must not run in the child.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).step(&starting)?;
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread sleeps until the child execs or exits, so the child alone uses `plan`,
    // `failure` and `stack`. It makes only system calls, from a few small frames.
    let cloned = unsafe { clone(in_child, &mut stack, flags, Some(libc::SIGCHLD)) };
    let _ = mask.thread_set_mask();
    let pid = Pid::from_raw(cloned.step(&starting)?.as_raw()).expect("a child's pid is positive");

    let Some((step, errno)) = failure else { return Ok(pid) };
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
    let doing = match (step, program.user) {
        (Step::Directory, _) => {
            return Err(LaunchError::Directory(program.cwd.unwrap_or_default(), errno.into()));
        }
        (Step::Identity, Some(user)) => format!("switch to uid {} and gid {}", user.uid, user.gid),
        _ => starting,
    };
    Ok(Err(errno).step(doing)?)
}
