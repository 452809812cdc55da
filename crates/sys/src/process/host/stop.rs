//! Ends processes on the host, where no init of ours stands over them.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use procfs::process::Stat;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::process::handle::Process;
use crate::process::run_processes::RunProcesses;
use crate::process::table::{GRACE, PATIENCE, all, tag_limit, thread_states};
use crate::process::tag::Tag;

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Signals the process group that `leader` began. Returns false if nothing is left of it.
pub fn signal_group(leader: &Process, signal: Signal) -> bool {
    Pid::from_raw(leader.pid).is_some_and(|group| kill_process_group(group, signal).is_ok())
}

/// Ends the session of `leader`: SIGTERM, and SIGKILL after `grace`.
pub async fn stop_job(leader: &Process, grace: Duration) {
    let (leader, id) = (leader.clone(), leader.pid);
    let is_member = move |_: &procfs::process::Process, stat: &Stat| stat.session == id;
    stop(grace, matching(is_member), move |members| {
        // A signal to a group also reaches a child that is just being forked.
        let first = if grace.is_zero() { Signal::KILL } else { Signal::TERM };
        for signal in [first, Signal::CONT] {
            signal_group(&leader, signal);
        }
        members.retain(|member| member.pgrp != id);
    })
    .await;
}

/// Ends `shell` and all that its run with `tag` started, as a sandbox's init does.
pub async fn stop_run(tag: Tag, shell: &Process) {
    let mut run = RunProcesses::new(tag, shell.is_running().then_some(shell.pid));
    // The shell comes first, or it would go on to its next command when a child dies.
    stop(GRACE, move || run.scan(None), |_| {}).await;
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
    stop(GRACE, matching(is_member), |_| {}).await;
}

/// Ends all that descends from the daemon.
pub async fn stop_descendants(grace: Duration) {
    let own = std::process::id().cast_signed();
    let parent_of = |pid: &i32| Some(procfs::process::Process::new(*pid).ok()?.stat().ok()?.ppid);
    let is_member = move |_: &procfs::process::Process, stat: &Stat| {
        std::iter::successors(Some(stat.ppid), parent_of).any(|ancestor| ancestor == own)
    };
    stop(grace, matching(is_member), |_| {}).await;
}

/// Lists the processes that `is_member` picks and that have not exited.
fn matching(is_member: impl Fn(&procfs::process::Process, &Stat) -> bool) -> impl FnMut() -> Vec<Stat> {
    move || {
        let is_live_member =
            |process, stat: &Stat| is_member(&process, stat) && thread_states(&process).next().is_some();
        all().filter_map(|process| process.stat().ok().filter(|stat| is_live_member(process, stat))).collect()
    }
}

/// `begin` is given the members, and leaves those that are to get SIGTERM, in order.
async fn stop(
    grace: Duration,
    mut remaining: impl FnMut() -> Vec<Stat> + Send + 'static,
    begin: impl FnOnce(&mut Vec<Stat>) + Send + 'static,
) {
    let send = |members: &[Stat], signals: &[Signal]| {
        for pid in members.iter().filter_map(|member| Pid::from_raw(member.pid)) {
            // It fails if the process has just exited, or has become another user's.
            for signal in signals {
                let _ = kill_process(pid, *signal);
            }
        }
    };
    let work = move || {
        let (began, mut members, mut pause) = (Instant::now(), remaining(), Duration::from_micros(250));
        begin(&mut members);
        send(&members, &[Signal::TERM, Signal::CONT]);
        loop {
            let (members, elapsed) = (remaining(), began.elapsed());
            if elapsed >= grace {
                send(&members, &[Signal::KILL]);
            }
            if members.is_empty() || elapsed > grace + PATIENCE {
                return;
            }
            // Most are not our children, so their end is no event here.
            std::thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    };
    drop(tokio::task::spawn_blocking(work).await);
}
