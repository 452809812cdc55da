//! Ends idle sessions, removes ended ones whose retention is over, and starts the image store's upkeep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::periodic::PeriodicJob;
use crate::session::{Cause, Session, Shared};

const TICK: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Gc(pub Arc<Shared>);

impl PeriodicJob for Gc {
    fn interval(&self) -> Duration {
        TICK
    }

    fn tick(&self) {
        let now = Instant::now();
        let registry = &self.0.registry;
        let is_due = |session: &Session| session.summary().expires.is_some_and(|at| at <= now);
        for session in registry.monitored().into_iter().chain(registry.expired(now)).filter(is_due) {
            // The session checks again: a run may be ahead of this message.
            session.end(Cause::Expired);
        }
        if let Some(store) = self.0.store().filter(|store| store.images.is_upkeep_due()) {
            tokio::task::spawn_blocking(move || store.images.upkeep());
        }
    }
}
