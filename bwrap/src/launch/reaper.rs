//! Reaps the orphans that come to the daemon as PID 1 or a subreaper.
//!
//! The daemon's own children each have a task that waits for them. The reaper looks at a zombie
//! before taking it and leaves those alone, so it can never steal an exit status.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::sys::first_zombie;

struct Children {
    /// How many are being started, and so have no known pid yet.
    starting: usize,
    claimed: BTreeSet<i32>,
}

static CHILDREN: Mutex<Children> = Mutex::new(Children { starting: 0, claimed: BTreeSet::new() });
static CHANGED: Notify = Notify::const_new();

fn children() -> MutexGuard<'static, Children> {
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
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
    let orphan = first_zombie().filter(|pid| children.starting == 0 && !children.claimed.contains(pid));
    orphan.and_then(Pid::from_raw).is_some_and(|pid| waitpid(Some(pid), WaitOptions::NOHANG).is_ok())
}
