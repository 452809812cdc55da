//! File timestamps, and readings of the clock that can be compared with them.
//!
//! Ledgers and journals store these types, so their fields are part of the state directory's format.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{self, MemfdFlags, StatxTimestamp, Timespec, Timestamps};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::meta::stat;

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64, pub u32);

impl Time {
    /// Earlier than any file's timestamp.
    pub const MIN: Self = Self(i64::MIN, 0);
    /// Later than any file's timestamp.
    pub const MAX: Self = Self(i64::MAX, 0);

    /// The present, such that every later change to any file gets a greater ctime. From Linux 6.13 no
    /// earlier change has a greater one; before that, changes in the same clock tick may.
    pub fn mark() -> Self {
        // A file that was statted since it last changed gets a fine-grained timestamp, and the kernel
        // then stamps no other file with an earlier one.
        let touch = |file: &OwnedFd| {
            let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
            fs::futimens(file, &Timestamps { last_access: now, last_modification: now }).ok()?;
            stat(file, c"").ok().map(|meta| meta.ctime)
        };
        let memfd = fs::memfd_create("clock", MemfdFlags::CLOEXEC).ok();
        let stamped = memfd.and_then(|file| touch(&file).and_then(|_| touch(&file)));
        match stamped.unwrap_or_else(Self::last_tick) {
            Self(seconds, 0) => Self(seconds - 1, 999_999_999),
            Self(seconds, nanoseconds) => Self(seconds, nanoseconds - 1),
        }
    }

    /// As `mark`, but no earlier change has a greater ctime on any kernel. This may wait for one tick.
    pub fn strict_mark() -> Self {
        let first = Self::mark();
        let began = Instant::now();
        loop {
            let mark = Self::mark();
            // The clock can be set back.
            if mark > first || began.elapsed() > Duration::from_millis(50) {
                return mark;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// One nanosecond later.
    #[must_use]
    pub fn next(self) -> Self {
        match self {
            Self(seconds, 999_999_999..) => Self(seconds.saturating_add(1), 0),
            Self(seconds, nanoseconds) => Self(seconds, nanoseconds + 1),
        }
    }

    fn last_tick() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self(now.tv_sec, now.tv_nsec.try_into().unwrap_or(0))
    }
}

impl From<StatxTimestamp> for Time {
    fn from(stamp: StatxTimestamp) -> Self {
        Self(stamp.tv_sec, stamp.tv_nsec)
    }
}

/// The two timestamps that a program can set.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Times {
    pub atime: Time,
    pub mtime: Time,
}

impl From<Times> for Timestamps {
    fn from(Times { atime, mtime }: Times) -> Self {
        let timespec = |Time(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds.into() };
        Self { last_access: timespec(atime), last_modification: timespec(mtime) }
    }
}

pub fn set_times(file: impl AsFd, times: Times) -> io::Result<()> {
    Ok(fs::futimens(file, &times.into())?)
}
