//! Kills the processes of commands, shells and terminals on the host if the daemon dies.
//!
//! One process waits for the daemon's socket to close, and sleeps until then. It finds them in two ways.
//! Each has a *mark* as its hard limit on file locks, which Linux ignores and every descendant inherits.
//! And since `su` resets limits, the daemon lists the session leaders that it has started in a shared file.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use procfs::process::{LimitValue, Process};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::SendFlags;
use rustix::process::{Pid, Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};

use super::service::Service;
use crate::process::table::{SIGNAL_TIMEOUT, all, thread_states};

pub const SERVICE: Service = Service { argument: "--watchdog", process_name: c"execd-watchdog", serve };

/// Marks lie above every run's tag, which is the soft limit, and below "unlimited".
const MIN_MARK: u64 = 3 << 61;
const MARK_END: u64 = (1 << 63) - 1;
/// The shared file is a list of 64-bit words: the mark, and then leaders' pids. Zero means none.
const WORD_BYTES: u64 = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

static WATCHDOG: OnceLock<Watchdog> = OnceLock::new();

pub struct Watchdog {
    /// `None` if the daemon's own limit leaves no room for one.
    mark: Option<u64>,
    file: File,
    socket: Mutex<Option<OwnedFd>>,
    slots: Mutex<Slots>,
}

/// The places for leaders in the shared file.
#[derive(Default)]
struct Slots {
    last: u64,
    free: Vec<u64>,
}

/// Starts the watchdog unless it runs already. This blocks.
pub fn ensure_running() -> Option<&'static Watchdog> {
    let start = || -> io::Result<_> {
        let watchdog = match WATCHDOG.get() {
            Some(watchdog) => watchdog,
            None => Watchdog::new().map(|new| WATCHDOG.get_or_init(|| new))?,
        };
        // When PID 1 dies the kernel does this job, so it needs only the mark, for `kill_user_processes`.
        if !getpid().is_init() {
            SERVICE.connect(&mut watchdog.socket.lock(), || Ok(watchdog.file.try_clone()?.into()))?;
        }
        Ok(watchdog)
    };
    if let Err(error) = start() {
        tracing::warn!(%error, "cannot start the watchdog, so host processes would outlive a crash");
    }
    // A watchdog that starts later finds these processes too.
    WATCHDOG.get()
}

/// Has the watchdog exit without killing anything. After an orderly shutdown, the jobs that finished
/// commands left behind are meant to go on.
pub fn dismiss_watchdog() {
    if let Some(socket) = WATCHDOG.get().and_then(|watchdog| watchdog.socket.lock().take()) {
        let _ = rustix::net::send(socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

/// Kills what commands, shells, terminals and hooks have left running. The entrypoint's processes have no mark.
pub async fn kill_user_processes() {
    if let Some(watchdog) = WATCHDOG.get() {
        let _ = tokio::task::spawn_blocking(|| kill_all(watchdog.mark, HashSet::new())).await;
    }
}

impl Watchdog {
    fn new() -> io::Result<Self> {
        // Only privilege can raise a hard limit, and a daemon under another's watchdog has a mark already.
        let end = getrlimit(Resource::Locks).maximum.map_or(MARK_END, |limit| limit.min(MARK_END));
        let random = RandomState::new().hash_one(());
        let mark = random.checked_rem(end.saturating_sub(MIN_MARK)).map(|offset| MIN_MARK + offset);
        let file = File::from(memfd_create("execd-watchdog", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&mark.unwrap_or(0).to_ne_bytes(), 0)?;
        Ok(Self { mark, file, socket: Mutex::default(), slots: Mutex::default() })
    }

    /// Runs in a new child, and makes only a system call.
    pub fn mark_caller(&self) {
        if self.mark.is_some() {
            let _ = setrlimit(Resource::Locks, Rlimit { current: self.mark, maximum: self.mark });
        }
    }

    pub fn add_leader(&'static self, pid: Pid) -> Leader {
        let mut slots = self.slots.lock();
        let slot = slots.free.pop().unwrap_or_else(|| {
            slots.last += 1;
            slots.last
        });
        drop(slots);
        self.write(slot, pid.as_raw_pid().unsigned_abs().into());
        Leader { watchdog: self, slot }
    }

    /// The file is in memory. If a write fails, the process still has its mark.
    fn write(&self, slot: u64, word: u64) {
        let _ = self.file.write_all_at(&word.to_ne_bytes(), slot * WORD_BYTES);
    }
}

/// Drop this when the process has been reaped, since its pid can then become another's.
pub struct Leader {
    watchdog: &'static Watchdog,
    slot: u64,
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.watchdog.write(self.slot, 0);
        self.watchdog.slots.lock().free.push(self.slot);
    }
}

fn serve() -> io::Result<()> {
    // A byte dismisses it. The end of the stream means that the daemon has died.
    if rustix::io::retry_on_intr(|| rustix::io::read(io::stdin(), &mut [0]))? > 0 {
        return Ok(());
    }
    let mut bytes = Vec::new();
    File::from(io::stdout().as_fd().try_clone_to_owned()?).read_to_end(&mut bytes)?;
    let mut words = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
    let mark = words.next().filter(|mark| *mark != 0);
    kill_all(mark, words.filter_map(|pid| pid.try_into().ok()).filter(|pid| *pid != 0).collect());
    Ok(())
}

fn kill_all(mark: Option<u64>, mut sessions: HashSet<i32>) {
    let began = Instant::now();
    // A process may fork between being listed and being killed.
    while kill_members(mark, &mut sessions) && began.elapsed() < SIGNAL_TIMEOUT {
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Kills each process that has `mark`, is in one of `sessions` or is a child of such a process, and adds
/// its session to those. Returns whether there was any.
fn kill_members(mark: Option<u64>, sessions: &mut HashSet<i32>) -> bool {
    let is_marked = |process: &Process| {
        let limit = process.limits().map(|limits| limits.max_file_locks.hard_limit);
        matches!(limit, Ok(LimitValue::Value(limit)) if Some(limit) == mark)
    };
    let live = all().filter(|process| thread_states(process).next().is_some());
    let mut others: Vec<_> =
        live.filter_map(|process| Some((process.stat().ok()?, is_marked(&process)))).collect();
    let mut members = HashSet::new();
    loop {
        let count = members.len();
        others.retain(|(stat, is_marked)| {
            let is_member = *is_marked || sessions.contains(&stat.session) || members.contains(&stat.ppid);
            if is_member {
                members.insert(stat.pid);
                // Zero stands for every session that began outside this pid namespace.
                sessions.extend(Some(stat.session).filter(|session| *session != 0));
            }
            !is_member
        });
        if members.len() == count {
            break;
        }
    }
    let killed =
        members.into_iter().filter_map(Pid::from_raw).filter(|pid| kill_process(*pid, Signal::KILL).is_ok());
    killed.count() > 0
}
