//! Finds and stops the processes of the sandbox, through its own `/proc`.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use execd_sys::process::table::{GRACE, PATIENCE, all, thread_states};
use execd_sys::process::{RunProcesses, Tag};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;

const MAX_NAMED_HOLDERS: usize = 8;
pub const EVERYONE: Pid = Pid::from_raw(-1);

pub fn count_besides(pid: Option<i32>) -> usize {
    all().filter(|process| Some(process.pid) != pid).count()
}

pub fn signal(pid: i32, signal: Signal) {
    // It fails only if the process has just exited.
    let _ = kill(Pid::from_raw(pid), signal);
}

pub fn kill_all() {
    let _ = kill(EVERYONE, Signal::SIGKILL);
}

/// A run's processes on their way out.
pub struct Stop {
    processes: RunProcesses,
    began: Instant,
}

impl Stop {
    /// `spawned` holds the processes that init has started.
    pub fn begin(tag: Tag, leader: Option<i32>, spawned: &HashSet<i32>) -> Self {
        let mut stop = Self { processes: RunProcesses::new(tag, leader), began: Instant::now() };
        // The leader comes first, or it would go on to its next command when a child dies.
        for member in stop.processes.scan(Some(spawned)) {
            signal(member.pid, Signal::SIGTERM);
            signal(member.pid, Signal::SIGCONT);
        }
        stop
    }

    /// When to call `advance` if no child has exited by then.
    pub fn next_step(&self) -> Instant {
        (self.began + GRACE).max(Instant::now() + Duration::from_millis(10))
    }

    /// Returns true when there is nothing more to do.
    pub fn advance(&mut self, spawned: &HashSet<i32>) -> bool {
        let remaining = self.processes.scan(Some(spawned));
        let elapsed = self.began.elapsed();
        if elapsed >= GRACE {
            remaining.iter().for_each(|member| signal(member.pid, Signal::SIGKILL));
        }
        remaining.is_empty() || elapsed > PATIENCE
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
