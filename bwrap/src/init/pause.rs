//! Keeps every process of the sandbox from running.

use std::collections::HashSet;
use std::time::{Duration, Instant};
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::process::raw::{detach, seize_and_stop};
use execd_sys::process::table::{GRACE, SIGNAL_TIMEOUT, all, thread_states};
use nix::sys::signal::{Signal, kill};
use procfs::process::Process;

use super::freezer::Freezer;
use super::processes::{EVERYONE, signal};

/// The processes go on when it is dropped.
pub enum Pause {
    /// The workload can neither see nor undo this.
    Frozen { _guard: Frozen },
    /// For a sandbox with no cgroup.
    Stopped { _guard: Stopped },
}

impl Pause {
    pub fn begin(freezer: Option<&Freezer>) -> io::Result<Self> {
        Ok(match freezer {
            Some(freezer) => Self::Frozen { _guard: Frozen::begin(freezer.clone())? },
            None => Self::Stopped { _guard: Stopped::begin()? },
        })
    }
}

/// Polls `is_paused`, which is told how long it has taken so far.
fn wait_until(mut is_paused: impl FnMut(Duration) -> io::Result<bool>) -> io::Result<()> {
    let began = Instant::now();
    let mut interval = Duration::from_micros(50);
    while !is_paused(began.elapsed())? {
        if began.elapsed() > SIGNAL_TIMEOUT {
            return Err(io::Error::other("a background process does not pause"));
        }
        // Only a parent is told when a process stops, and a cgroup's events come up to 10 ms late.
        std::thread::sleep(interval);
        interval = (interval * 2).min(Duration::from_millis(10));
    }
    Ok(())
}

pub struct Frozen(Freezer);

impl Frozen {
    fn begin(freezer: Freezer) -> io::Result<Self> {
        freezer.set(true).context("freeze the session's cgroup")?;
        let frozen = Self(freezer);
        // A thread in uninterruptible sleep freezes only when it wakes, but runs no code before that.
        let none_runs = || all().all(|process| thread_states(&process).all(|state| state != 'R'));
        wait_until(|elapsed| Ok(frozen.0.is_frozen()? || elapsed > GRACE && none_runs()))?;
        Ok(frozen)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.set(false).expect("the file that froze a cgroup can thaw it");
    }
}

pub struct Stopped {
    /// These stay stopped afterwards.
    stopped_before: HashSet<i32>,
    /// Interactive shells, which must not see their jobs stop.
    shells: Vec<i32>,
    /// Threads that are held with `ptrace`.
    traced: Vec<i32>,
}

impl Stopped {
    fn begin() -> io::Result<Self> {
        let is_stopped = |process: &Process| process.stat().is_ok_and(|stat| stat.state == 'T');
        let stopped_before = all().filter(is_stopped).map(|process| process.pid).collect();
        let mut pause = Self {
            stopped_before,
            shells: execd_sys::process::terminal::job_controllers(),
            traced: Vec::new(),
        };
        let began = Instant::now();
        for shell in pause.shells.iter().flat_map(|pid| Process::new(*pid)) {
            signal(shell.pid, Signal::SIGSTOP);
            while thread_states(&shell).any(|state| state != 'T') && began.elapsed() < GRACE {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        wait_until(|elapsed| {
            let _ = kill(EVERYONE, Signal::SIGSTOP);
            // The parent in a vfork sleeps uninterruptibly for as long as its child is stopped.
            let is_at_rest = |state| matches!(state, 'T' | 't') || state == 'D' && elapsed > GRACE;
            let traced_before = pause.traced.len();
            let mut all_at_rest = true;
            for process in all() {
                all_at_rest &= thread_states(&process).all(is_at_rest);
                if has_sigcont_timer(&process) {
                    pause.trace(&process);
                }
            }
            // Until it was traced, a process could still wake the others.
            Ok(all_at_rest && pause.traced.len() == traced_before)
        })?;
        Ok(pause)
    }

    /// SIGCONT does not end a `ptrace` stop. This does nothing where init may not trace.
    fn trace(&mut self, process: &Process) {
        let threads = process.tasks().into_iter().flatten().flatten().map(|task| task.tid);
        // The kernel refuses a thread that is traced already.
        self.traced.extend(threads.filter(|thread| seize_and_stop(*thread).is_ok()));
    }
}

/// See proc_pid_timers(5).
fn has_sigcont_timer(process: &Process) -> bool {
    let timers = fs::read_to_string(format!("/proc/{}/timers", process.pid));
    timers.is_ok_and(|timers| timers.contains(&format!("signal: {}/", libc::SIGCONT)))
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // One that has not stopped yet is detached when init hears that it has.
        self.traced.iter().for_each(|thread| detach(*thread));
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
