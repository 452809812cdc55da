//! Pseudo-terminals, and the job control around a shell that leads one. The daemon uses this for
//! shells on the host, and init for those in a sandbox.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getsid};
use procfs::process::{Process, Stat, all_processes};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Uid, fchown, fstat, open, openat2};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, isatty, tcgetattr, tcsetattr, tcsetwinsize};
use serde::{Deserialize, Serialize};

use crate::error::IoContext;

/// A new terminal of 80 by 24: its master, which does not block, and its slave. With the `root` of a
/// sandbox, it is one of that sandbox's own, so its name means the same terminal inside.
pub fn open_pair(root: Option<BorrowedFd>) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let master = match root {
        Some(root) => openat2(root, "dev/pts/ptmx", flags, Mode::empty(), confined),
        None => open("/dev/ptmx", flags, Mode::empty()),
    };
    let master = master.context("open a pseudo-terminal")?;
    unlockpt(&master)?;
    let slave = ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
        .context("open a pseudo-terminal's slave")?;
    // Backspace then erases a whole character.
    let mut modes = tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, 80, 24)?;
    Ok((master, slave))
}

/// The kernel tells the foreground job with SIGWINCH.
pub fn resize(terminal: impl AsFd, columns: u16, rows: u16) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Gives `owner` the terminals and pipes among a workload's standard streams, so that it can open
/// them again, as `/dev/stderr` does.
pub fn chown_streams(fds: &[(RawFd, OwnedFd)], owner: u32) -> io::Result<()> {
    for (_, stream) in fds.iter().filter(|(number, _)| *number <= 2) {
        if isatty(stream) || FileType::from_raw_mode(fstat(stream)?.st_mode).is_fifo() {
            // If this is not permitted, the workload still has the open fd.
            let _ = fchown(stream, Some(Uid::from_raw(owner)), None);
        }
    }
    Ok(())
}

/// What can be done to the processes under a shell.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum JobControl {
    /// Signals the terminal's foreground job or, with no terminal, the shell's group.
    Signal(i32),
    /// Kills the shell and the foreground job. Other jobs get SIGHUP, so `nohup` protects them.
    HangUp,
}

impl JobControl {
    /// `leader` must be a child that has not been reaped, or its pid could be another's. This blocks.
    pub fn apply(self, leader: i32) {
        let shell = Pid::from_raw(leader);
        let foreground = Process::new(leader).and_then(|process| process.stat()).map_or(0, |stat| stat.tpgid);
        // A terminal remembers the number of a group that has ended, and numbers are used again.
        let is_ours =
            |group: &Pid| group.as_raw() > 1 && getsid(Some(*group)).ok().is_none_or(|id| id == shell);
        let foreground = Some(Pid::from_raw(foreground)).filter(is_ours).unwrap_or(shell);
        // A signal fails only if its target has just exited.
        match self {
            Self::Signal(number) => {
                let _ = Signal::try_from(number).and_then(|signal| killpg(foreground, signal));
            }
            Self::HangUp => {
                let _ = killpg(shell, Signal::SIGKILL);
                let _ = killpg(foreground, Signal::SIGKILL);
                for job in stats().filter(|stat| stat.session == leader).map(|stat| Pid::from_raw(stat.pid)) {
                    let _ = kill(job, Signal::SIGHUP);
                    let _ = kill(job, Signal::SIGCONT);
                }
            }
        }
    }
}

fn stats() -> impl Iterator<Item = Stat> {
    all_processes().into_iter().flatten().flatten().flat_map(|process| process.stat())
}

/// The shells that have a job on a terminal, outermost first. One that sees its job stop takes the
/// terminal away from it, so a pause must stop these first and continue them last.
pub fn job_controllers() -> Vec<i32> {
    let mut attached: Vec<Stat> = stats().filter(|stat| stat.tty_nr != 0).collect();
    attached.sort_by_key(|stat| (stat.starttime, stat.pid));
    let groups: HashMap<_, _> = attached.iter().map(|stat| (stat.pid, stat.pgrp)).collect();
    let jobs = attached.iter().filter(|stat| groups.get(&stat.ppid).is_some_and(|group| *group != stat.pgrp));
    let parents: HashSet<_> = jobs.map(|stat| stat.ppid).collect();
    attached.iter().map(|stat| stat.pid).filter(|pid| parents.contains(pid)).collect()
}
