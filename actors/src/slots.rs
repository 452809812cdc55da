//! Counts things against a limit that a reload may change. Lowering it ends nothing.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use execd_conf::Settings;

use crate::Error;

static RUNS: LazyLock<Slots> = LazyLock::new(Slots::default);

#[derive(Default)]
pub struct Slots(Arc<AtomicUsize>);

/// Dropping it makes room for another.
pub struct Slot(Arc<AtomicUsize>);

impl Slots {
    pub fn take(&self, limit: usize) -> Option<Slot> {
        let taken = self.0.fetch_update(Relaxed, Relaxed, |count| (count < limit).then_some(count + 1));
        taken.ok().map(|_| Slot(self.0.clone()))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Room for one more run, in an isolated session or a shell session.
pub fn take_run(settings: &Settings) -> Result<Slot, Error> {
    let limit = settings.max_runs;
    let full = || Error::TooMany(format!("max_runs ({limit}) is reached; wait for a run or stop one"));
    RUNS.take(limit).ok_or_else(full)
}

/// Refuses a request that would wait behind too many others. Every request is first in line for a moment.
pub fn check_queue(waiting: usize, settings: &Settings) -> Result<(), Error> {
    let limit = settings.max_queued_per_session;
    if waiting >= limit.max(1) {
        return Err(Error::TooMany(format!("max_queued_per_session ({limit}) is reached; try again later")));
    }
    Ok(())
}
