//! Reaps the orphans that come to the daemon as PID 1 or a subreaper.
//!
//! The daemon's own children each have a task that waits for them. The reaper looks at a zombie
//! before taking it and leaves those alone, so it can never steal an exit status.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::process::raw::first_zombie;

/// How often children that have yet to call exec are checked for a stop.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(500);

struct Children {
    /// How many are being started, and so have no known pid yet.
    starting: usize,
    claimed: BTreeSet<i32>,
    /// The pid of each `Starting`, or 0 until that has one.
    before_exec: Vec<Arc<AtomicI32>>,
    is_checking_for_stops: bool,
}

static CHILDREN: Mutex<Children> = Mutex::new(Children {
    starting: 0,
    claimed: BTreeSet::new(),
    before_exec: Vec::new(),
    is_checking_for_stops: false,
});
static CHANGED: Notify = Notify::const_new();

fn children() -> MutexGuard<'static, Children> {
    CHILDREN.lock()
}

/// Whether the daemon started this child itself.
pub fn is_claimed(pid: i32) -> bool {
    children().claimed.contains(&pid)
}

/// The right to reap one child. Take it before the child starts, and drop it once it is reaped.
pub struct Claim(Option<i32>);

impl Claim {
    pub fn before_start() -> Self {
        children().starting += 1;
        Self(None)
    }

    pub fn on(self, pid: i32) -> Self {
        children().claimed.insert(pid);
        Self(Some(pid))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        match self.0 {
            Some(pid) => _ = children().claimed.remove(&pid),
            None => children().starting -= 1,
        }
        CHANGED.notify_one();
    }
}

/// A user's program between fork and exec. Its parent's thread sleeps meanwhile, and another process
/// of that user can make this last by stopping it. So unlike a `Claim` before its start, this holds
/// up no reaping, and a child that is found stopped is killed.
pub struct Starting(Arc<AtomicI32>);

impl Starting {
    pub fn new() -> Self {
        let pid = Arc::<AtomicI32>::default();
        let mut children = children();
        children.before_exec.push(pid.clone());
        if !std::mem::replace(&mut children.is_checking_for_stops, true) {
            tokio::spawn(kill_stopped_children());
        }
        Self(pid)
    }

    /// Where the kernel must store the pid before the child runs.
    pub fn pid(&self) -> &AtomicI32 {
        &self.0
    }

    pub fn finish(self) -> Claim {
        let pid = self.0.load(SeqCst);
        children().claimed.insert(pid);
        Claim(Some(pid))
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        children().before_exec.retain(|pid| !Arc::ptr_eq(pid, &self.0));
    }
}

/// Ends when nothing is starting, so an idle daemon has no timer.
async fn kill_stopped_children() {
    let check = || {
        let pids: Vec<_> = children().before_exec.clone();
        for noted in &pids {
            let pid = noted.load(SeqCst);
            let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
            // While it is listed it cannot be reaped, so the pid is still its own.
            let children = children();
            if stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
                && children.before_exec.iter().any(|listed| Arc::ptr_eq(listed, noted))
                && let Some(pid) = Pid::from_raw(pid)
            {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    };
    loop {
        tokio::time::sleep(STOP_CHECK_INTERVAL).await;
        {
            let mut children = children();
            if children.before_exec.is_empty() {
                children.is_checking_for_stops = false;
                return;
            }
        }
        let _ = tokio::task::spawn_blocking(check).await;
    }
}

/// Runs for ever.
pub async fn reap_orphans() -> io::Result<()> {
    let mut deaths = signal(SignalKind::child())?;
    loop {
        // The kernel shows the same zombie until it is reaped, so a claimed one holds up the rest.
        while reap_one() {
            tokio::task::consume_budget().await;
        }
        tokio::select! {
            _ = deaths.recv() => {}
            () = CHANGED.notified() => {}
        }
    }
}

fn reap_one() -> bool {
    let children = children();
    let is_ours = |pid: &i32| {
        children.claimed.contains(pid) || children.before_exec.iter().any(|noted| noted.load(SeqCst) == *pid)
    };
    let orphan = first_zombie().filter(|pid| children.starting == 0 && !is_ours(pid));
    orphan.and_then(Pid::from_raw).is_some_and(|pid| waitpid(Some(pid), WaitOptions::NOHANG).is_ok())
}
