//! Reads the processes that `/proc` lists.

use std::time::Duration;

use procfs::process::{LimitValue, Process};

/// The time between SIGTERM and SIGKILL: enough to remove a lock file, too little to notice.
pub const GRACE: Duration = Duration::from_millis(250);

/// How long to wait for SIGKILL or SIGSTOP to work. A process in uninterruptible sleep can outlast
/// either for any time.
pub const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Every process but init.
pub fn all() -> impl Iterator<Item = Process> {
    procfs::process::all_processes().into_iter().flatten().flatten().filter(|process| process.pid != 1)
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
