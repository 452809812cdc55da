//! Counts things against a limit that a reload may change. Lowering it ends nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
