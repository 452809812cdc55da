//! Drives a [`Stop`] on the host, and picks the processes that the daemon ends in bulk.

use std::ops::RangeInclusive;
use std::time::Duration;

use procfs::process::Stat;
use rustix::process::Signal;

use super::reaper::is_claimed;
use crate::process::handle::Process;
use crate::process::stop::{self, Stop, StopScope};
use crate::process::table::{GRACE, tag_limit};
use crate::process::tag::Tag;

const MIN_POLL_INTERVAL: Duration = Duration::from_micros(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Signals the process group that `leader` began. Returns false if nothing is left of it.
pub fn signal_group(leader: &Process, signal: Signal) -> bool {
    stop::signal_group(leader.pid, signal)
}

pub async fn stop(leader: &Process, scope: StopScope) {
    let leader = leader.clone();
    drive(move || Stop::begin(scope, leader.pid, !leader.is_running(), None)).await;
}

/// Ends `shells` and what is left in their sessions. An ended shell's id may have been reused, so
/// there a process must also have one of `tags`.
pub async fn stop_shells(shells: Vec<Process>, tags: RangeInclusive<Tag>) {
    let limits = tags.start().limit()..=tags.end().limit();
    let is_member = move |process: &procfs::process::Process, stat: &Stat| {
        shells.iter().filter(|shell| shell.pid == stat.session).any(|shell| {
            shell.is_running() || tag_limit(process).is_some_and(|limit| limits.contains(&limit))
        })
    };
    drive(|| Stop::begin_where(GRACE, is_member)).await;
}

/// Ends all that descends from the daemon.
pub async fn stop_descendants(grace: Duration) {
    let own = std::process::id().cast_signed();
    let parent_of = |pid: &i32| Some(procfs::process::Process::new(*pid).ok()?.stat().ok()?.ppid);
    let is_member = move |_: &procfs::process::Process, stat: &Stat| {
        std::iter::successors(Some(stat.ppid), parent_of).any(|ancestor| ancestor == own)
    };
    drive(move || Stop::begin_where(grace, is_member)).await;
}

/// Ends the orphans that have come to the daemon in init mode, and all that descends from them.
pub async fn stop_orphans(grace: Duration) {
    let own = std::process::id().cast_signed();
    let parent_of = |stat: &Stat| procfs::process::Process::new(stat.ppid).ok()?.stat().ok();
    let is_member = move |_: &procfs::process::Process, stat: &Stat| {
        let child = std::iter::successors(Some(stat.clone()), parent_of).find(|stat| stat.ppid == own);
        // The daemon's helper processes are orphans too.
        child.is_some_and(|child| !is_claimed(child.pid) && !child.comm.starts_with("execd-"))
    };
    drive(move || Stop::begin_where(grace, is_member)).await;
}

async fn drive(begin: impl FnOnce() -> Stop + Send + 'static) {
    let work = move || {
        let mut stop = begin();
        let mut interval = MIN_POLL_INTERVAL;
        while !stop.advance(None) {
            // Most of the processes are not the daemon's children, so no event tells of their exit.
            std::thread::sleep(interval);
            interval = (interval * 2).min(MAX_POLL_INTERVAL);
        }
    };
    let _ = tokio::task::spawn_blocking(work).await;
}
