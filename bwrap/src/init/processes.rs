//! Finds, stops and pauses the processes of the sandbox, through its own `/proc`.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{LimitValue, Process};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;

use crate::Tag;

/// Between SIGTERM and SIGKILL: enough to remove a lock file, too little to notice.
pub const GRACE: Duration = Duration::from_millis(250);
/// A process in uninterruptible sleep can outlast SIGKILL, or SIGSTOP, for any time.
pub const PATIENCE: Duration = Duration::from_secs(2);
const MAX_NAMED_HOLDERS: usize = 8;
const EVERYONE: Pid = Pid::from_raw(-1);

/// Every process but init.
pub fn all() -> impl Iterator<Item = Process> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter(|process| process.pid != 1)
}

pub fn count_besides(pid: Option<i32>) -> usize {
    all().filter(|process| Some(process.pid) != pid).count()
}

/// The scheduler state of each thread that has not exited.
pub fn thread_states(process: &Process) -> impl Iterator<Item = char> {
    let states =
        process.tasks().into_iter().flatten().flatten().filter_map(|task| Some(task.stat().ok()?.state));
    states.filter(|state| !matches!(state, 'Z' | 'X'))
}

/// The limit that holds a process's tag.
pub fn tag_limit(process: &Process) -> Option<u64> {
    match process.limits().ok()?.max_file_locks.soft_limit {
        LimitValue::Value(value) => Some(value),
        LimitValue::Unlimited => None,
    }
}

fn signal(pid: i32, signal: Signal) {
    // It fails only if the process has just exited.
    let _ = kill(Pid::from_raw(pid), signal);
}

pub fn kill_all() {
    let _ = kill(EVERYONE, Signal::SIGKILL);
}

/// A run's processes on their way out.
pub struct Stop {
    tag: Tag,
    leader: Option<i32>,
    began: Instant,
}

impl Stop {
    pub fn begin(tag: Tag, leader: Option<i32>) -> Self {
        let stop = Self { tag, leader, began: Instant::now() };
        // The leader comes first, or it would go on to its next command when a child dies.
        let others = stop.remaining().into_iter().filter(|pid| Some(*pid) != leader);
        for pid in leader.into_iter().chain(others) {
            signal(pid, Signal::SIGTERM);
            signal(pid, Signal::SIGCONT);
        }
        stop
    }

    fn remaining(&self) -> Vec<i32> {
        let is_tagged = |process: &Process| tag_limit(process) == Some(self.tag.limit());
        let ours = all().filter(|process| Some(process.pid) == self.leader || is_tagged(process));
        ours.filter(|process| thread_states(process).next().is_some()).map(|process| process.pid).collect()
    }

    /// When to call `advance` if no child has exited by then.
    pub fn next_step(&self) -> Instant {
        (self.began + GRACE).max(Instant::now() + Duration::from_millis(10))
    }

    /// Returns true when there is nothing more to do.
    pub fn advance(&self) -> bool {
        let (remaining, elapsed) = (self.remaining(), self.began.elapsed());
        if elapsed >= GRACE {
            remaining.iter().for_each(|pid| signal(*pid, Signal::SIGKILL));
        }
        remaining.is_empty() || elapsed > PATIENCE
    }
}

/// Keeps every process stopped until it is dropped.
pub struct Pause {
    /// These stay stopped afterwards.
    stopped_before: HashSet<i32>,
    /// Interactive shells, which must not see their jobs stop.
    shells: Vec<i32>,
}

impl Pause {
    pub fn begin() -> io::Result<Self> {
        let is_stopped = |process: &Process| process.stat().is_ok_and(|stat| stat.state == 'T');
        let stopped_before = all().filter(is_stopped).map(|process| process.pid).collect();
        let pause = Self { stopped_before, shells: crate::terminal::job_controllers() };
        let began = Instant::now();
        for shell in pause.shells.iter().flat_map(|pid| Process::new(*pid)) {
            signal(shell.pid, Signal::SIGSTOP);
            while thread_states(&shell).any(|state| state != 'T') && began.elapsed() < GRACE {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        let mut interval = Duration::from_micros(50);
        loop {
            let _ = kill(EVERYONE, Signal::SIGSTOP);
            // The parent in a vfork sleeps uninterruptibly for as long as its child is stopped.
            let is_at_rest = |state| matches!(state, 'T' | 't') || state == 'D' && began.elapsed() > GRACE;
            if all().all(|process| thread_states(&process).all(is_at_rest)) {
                return Ok(pause);
            }
            if began.elapsed() > PATIENCE {
                return Err(io::Error::other("a background process does not pause"));
            }
            // Only a parent is told when a process stops, so there is no event to wait for.
            std::thread::sleep(interval);
            interval = (interval * 2).min(Duration::from_millis(10));
        }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        if self.stopped_before.is_empty() && self.shells.is_empty() {
            let _ = kill(EVERYONE, Signal::SIGCONT);
            return;
        }
        let mut ours: Vec<_> =
            all().map(|process| process.pid).filter(|pid| !self.stopped_before.contains(pid)).collect();
        ours.sort_by_cached_key(|pid| self.shells.iter().rev().position(|shell| shell == pid));
        ours.into_iter().for_each(|pid| signal(pid, Signal::SIGCONT));
    }
}

/// Names the processes with a directory, descriptor or shared mapping on one of
/// `mounts`. One that cannot be inspected counts too.
pub fn holders(mounts: &[u64], shell: Option<i32>) -> Vec<String> {
    let is_on_mount = |path: &Path| match statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID) {
        Ok(stat) => mounts.contains(&stat.stx_mnt_id),
        Err(errno) => errno != Errno::NOENT,
    };
    let holds = |process: &Process| -> io::Result<bool> {
        let directory = Path::new("/proc").join(process.pid.to_string());
        // The idle shell waits in `/`, and is sent back into the new mount before its next run.
        if Some(process.pid) != shell && ["cwd", "root"].iter().any(|name| is_on_mount(&directory.join(name)))
        {
            return Ok(true);
        }
        if fs::read_dir(directory.join("fd"))?.flatten().any(|fd| is_on_mount(&fd.path())) {
            return Ok(true);
        }
        let maps = String::from_utf8_lossy(&fs::read(directory.join("maps"))?).into_owned();
        let shared = maps.lines().filter(|line| {
            line.split(' ').nth(1).is_some_and(|mode| mode.starts_with("rw") && mode.ends_with('s'))
        });
        Ok(shared.filter_map(|line| Some(&line[line.find('/')?..])).any(|path| is_on_mount(Path::new(path))))
    };
    let name = |process: Process| {
        format!("{} (pid {})", process.stat().map(|stat| stat.comm).unwrap_or_default(), process.pid)
    };
    let alive = all().filter(|process| thread_states(process).next().is_some());
    alive.filter(|process| holds(process).unwrap_or(true)).take(MAX_NAMED_HOLDERS).map(name).collect()
}
