//! Stops a set of processes: SIGTERM, and SIGKILL after a grace period.
//!
//! [`Stop`] never waits. The daemon drives it from a blocking thread, and init from its event loop.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};

use super::hang_up::HangUp;
use super::run_processes::RunProcesses;
use super::table::{GRACE, SIGNAL_TIMEOUT, all, thread_states};
use super::tag::Tag;

/// Which processes are stopped along with a leader.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum StopScope {
    /// All that the leader, a shell, started during the run with this tag.
    Run(Tag),
    /// All that are in the leader's Unix session and, in a container, in those of their children.
    /// With no `grace`, the first signal is SIGKILL.
    Session { grace: Duration },
    /// The process group of a leader that has exited gets SIGHUP and nothing more, so `nohup` protects a job.
    HangUp,
}

/// The processes that a sandbox's init has started. The host has no such list.
pub struct Spawned {
    pub pids: HashSet<i32>,
    /// Whether they may use `su` and `sudo`, which reset a child's limits and give it a new Unix session.
    pub is_container: bool,
}

/// Lists the processes to stop that have not exited yet.
type Scan = Box<dyn FnMut(Option<&Spawned>) -> Vec<Stat>>;

pub struct Stop(Method);

enum Method {
    Terminate(Termination),
    HangUp(HangUp),
}

struct Termination {
    scan: Scan,
    began: Instant,
    grace: Duration,
}

impl Stop {
    /// Sends the first signals. Once `leader` has been reaped, its pid may belong to another process.
    pub fn begin(scope: StopScope, leader: i32, is_reaped: bool, spawned: Option<&Spawned>) -> Self {
        match scope {
            StopScope::Run(tag) => {
                // The scan lists the shell first, or it would go on to its next command when a child dies.
                let mut run = RunProcesses::new(tag, (!is_reaped).then_some(leader));
                Self::terminate(Box::new(move |spawned| run.scan(spawned)), GRACE, None, spawned)
            }
            StopScope::Session { grace } => {
                let scan = match spawned.is_some_and(|spawned| spawned.is_container) {
                    true => scan_with_child_sessions(leader),
                    false => scan_for(move |_, stat| stat.session == leader),
                };
                Self::terminate(scan, grace, Some(leader), spawned)
            }
            StopScope::HangUp => Self(Method::HangUp(HangUp::new(leader))),
        }
    }

    /// As `begin`, for the processes that `is_member` picks.
    pub fn begin_where(grace: Duration, is_member: impl Fn(&Process, &Stat) -> bool + 'static) -> Self {
        Self::terminate(scan_for(is_member), grace, None, None)
    }

    /// `group` is signalled as a whole, which also reaches a child that is just being forked.
    fn terminate(mut scan: Scan, grace: Duration, group: Option<i32>, spawned: Option<&Spawned>) -> Self {
        let began = Instant::now();
        let mut members = scan(spawned);
        if let Some(group) = group {
            signal_group(group, if grace.is_zero() { Signal::KILL } else { Signal::TERM });
            signal_group(group, Signal::CONT);
            members.retain(|member| member.pgrp != group);
        }
        signal_each(&members, &[Signal::TERM, Signal::CONT]);
        Self(Method::Terminate(Termination { scan, began, grace }))
    }

    /// When the grace period ends. From then on, `advance` must be called even if no child exits.
    pub fn kill_time(&self) -> Instant {
        match &self.0 {
            Method::Terminate(termination) => termination.began + termination.grace,
            Method::HangUp(hang_up) => hang_up.began,
        }
    }

    /// Sends the signals that are due. Returns true when there is nothing more to do.
    pub fn advance(&mut self, spawned: Option<&Spawned>) -> bool {
        match &mut self.0 {
            Method::Terminate(termination) => termination.advance(spawned),
            Method::HangUp(hang_up) => hang_up.advance(),
        }
    }
}

impl Termination {
    /// Kills the processes that have outlasted the grace period. Returns true when none is left, or
    /// when those that are left have outlasted SIGKILL too.
    fn advance(&mut self, spawned: Option<&Spawned>) -> bool {
        let members = (self.scan)(spawned);
        let overdue = self.began.elapsed().checked_sub(self.grace);
        if overdue.is_some() {
            signal_each(&members, &[Signal::KILL]);
        }
        members.is_empty() || overdue > Some(SIGNAL_TIMEOUT)
    }
}

fn scan_for(is_member: impl Fn(&Process, &Stat) -> bool + 'static) -> Scan {
    Box::new(move |_| {
        let is_live_member =
            |process, stat: &Stat| is_member(&process, stat) && thread_states(&process).next().is_some();
        all().filter_map(|process| process.stat().ok().filter(|stat| is_live_member(process, stat))).collect()
    })
}

/// Lists the Unix session of `leader`, and every session in which a member has a child.
fn scan_with_child_sessions(leader: i32) -> Scan {
    let mut sessions = HashSet::from([leader]);
    let mut scan_all = scan_for(|_, _| true);
    Box::new(move |spawned| {
        let mut others = scan_all(spawned);
        let mut members = Vec::new();
        loop {
            let joined: Vec<_> = others.extract_if(.., |stat| sessions.contains(&stat.session)).collect();
            if joined.is_empty() {
                return members;
            }
            let parents: HashSet<_> = joined.iter().map(|stat| stat.pid).collect();
            sessions
                .extend(others.iter().filter(|stat| parents.contains(&stat.ppid)).map(|stat| stat.session));
            members.extend(joined);
        }
    })
}

fn signal_each(members: &[Stat], signals: &[Signal]) {
    for pid in members.iter().filter_map(|member| Pid::from_raw(member.pid)) {
        for signal in signals {
            // This fails if the process has just exited, or has become another user's.
            let _ = kill_process(pid, *signal);
        }
    }
}

/// Returns false if the process group has no members left.
pub fn signal_group(group: i32, signal: Signal) -> bool {
    Pid::from_raw(group).is_some_and(|group| kill_process_group(group, signal).is_ok())
}
