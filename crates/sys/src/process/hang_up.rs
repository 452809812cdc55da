//! Sends SIGHUP to the process group that a shell has left behind.
//!
//! A shell that ends with `nohup server &` exits before `nohup` has been loaded, so a signal sent at once
//! would kill the server. The signal therefore waits until each member is asleep or ignores it.

use std::time::{Duration, Instant};

use procfs::process::Stat;
use rustix::process::{Pid, Signal, test_kill_process_group};

use super::stop::signal_group;
use super::table::all;

/// A member that is still running after this long is busy, not starting.
const START_TIMEOUT: Duration = Duration::from_secs(2);
/// A scan is not atomic, so it can miss a parent that wakes as its child exits.
const QUIET_SCANS: u8 = 2;

pub(super) struct HangUp {
    group: i32,
    pub began: Instant,
    quiet_scans: u8,
}

impl HangUp {
    pub fn new(group: i32) -> Self {
        Self { group, began: Instant::now(), quiet_scans: 0 }
    }

    /// Returns true once the signal has been sent, or the group is empty.
    pub fn advance(&mut self) -> bool {
        if Pid::from_raw(self.group).is_none_or(|group| test_kill_process_group(group).is_err()) {
            return true;
        }
        let mut members =
            all().filter_map(|process| process.stat().ok()).filter(|stat| stat.pgrp == self.group);
        self.quiet_scans =
            if members.any(|member| may_be_starting(&member)) { 0 } else { self.quiet_scans + 1 };
        if self.quiet_scans < QUIET_SCANS && self.began.elapsed() < START_TIMEOUT {
            return false;
        }
        signal_group(self.group, Signal::HUP);
        signal_group(self.group, Signal::CONT);
        true
    }
}

fn may_be_starting(member: &Stat) -> bool {
    let ignores_signal = member.sigignore & (1 << (Signal::HUP.as_raw() - 1)) != 0;
    matches!(member.state, 'R' | 'D') && !ignores_signal
}
