//! Ends idle sessions, removes ended ones whose retention is over, and starts the image store's upkeep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::periodic::PeriodicJob;
use crate::session::{Cause, Shared};

const TICK: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Gc(pub Arc<Shared>);

impl PeriodicJob for Gc {
    fn interval(&self) -> Duration {
        TICK
    }

    fn tick(&self) {
        for session in self.0.registry.expired(Instant::now()) {
            // The session checks again: a run may be ahead of this message.
            session.end(Cause::Expired);
        }
        if let Some(store) = self.0.store().filter(|store| store.images.is_upkeep_due()) {
            tokio::task::spawn_blocking(move || store.images.upkeep());
        }
    }
}
