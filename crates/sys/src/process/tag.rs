//! The mark by which the processes of one run are found.

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Marks the processes of one run.
///
/// A shell sets it as its soft limit on file locks. Linux has not enforced that limit since 2.4.25,
/// yet every descendant inherits it, through `setsid`, double forks and cleared environments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    limit: u64,
    start_tick: u64,
}

impl Tag {
    /// For a run that is about to start.
    pub fn new(serial: u64) -> Self {
        Self::starting_now(LOWEST_TAG + serial % LOWEST_TAG)
    }

    /// For the host, where only a random `start` keeps one session's tags apart from another's.
    pub fn on_host(start: u64, serial: u64) -> Self {
        Self::starting_now((1 << 61) + start % (1 << 61) + serial)
    }

    fn starting_now(limit: u64) -> Self {
        let now = clock_gettime(ClockId::Boottime);
        let rate = procfs::ticks_per_second();
        let start_tick = now.tv_sec.unsigned_abs() * rate + now.tv_nsec.unsigned_abs() * rate / 1_000_000_000;
        Self { limit, start_tick }
    }

    pub fn limit(self) -> u64 {
        self.limit
    }

    /// When the run began, in the unit of a process's start time.
    pub(crate) fn start_tick(self) -> u64 {
        self.start_tick
    }

    /// Marks the caller, and all that it starts outside a run. In a container, `su` and `sudo` reset a
    /// process's limits to init's, so those do not show that it belongs to no run.
    pub fn mark_outside_runs() -> Result<(), Errno> {
        setrlimit(
            Resource::Locks,
            Rlimit { current: Some(Self::outside_runs()), ..getrlimit(Resource::Locks) },
        )
    }

    /// The limit that `mark_outside_runs` sets.
    pub(crate) fn outside_runs() -> u64 {
        getrlimit(Resource::Locks).maximum.unwrap_or(u64::MAX).min(LOWEST_TAG - 1)
    }

    /// Whether this limit could be some run's tag.
    pub(crate) fn is_tag(limit: u64) -> bool {
        limit >= LOWEST_TAG
    }
}

/// Large, so that the limit would be harmless if it were enforced.
const LOWEST_TAG: u64 = 1 << 30;
