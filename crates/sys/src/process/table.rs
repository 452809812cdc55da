//! Reads the processes that `/proc` lists.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use procfs::process::{LimitValue, Process};
use rustix::fs::{Dir, Mode, OFlags, openat};

/// The time between SIGTERM and SIGKILL: enough to remove a lock file, too little to notice.
pub const GRACE: Duration = Duration::from_millis(250);

/// How long to wait for SIGKILL or SIGSTOP to work. A process in uninterruptible sleep can outlast
/// either for any time.
pub const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Every process but init.
pub fn all() -> impl Iterator<Item = Process> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter(|process| process.pid != 1)
}

/// The same as bare pids, from the procfs at `path`. This opens no process's directory, and does not block.
pub fn pids(parent: impl AsFd, path: &str) -> io::Result<impl Iterator<Item = i32>> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let entries = Dir::new(openat(parent, path, flags, Mode::empty())?)?;
    Ok(entries
        .flatten()
        .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
        .filter(|pid| *pid != 1))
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
