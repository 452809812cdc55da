//! Ends idle sessions, and removes ended ones whose retention is over.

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
    }
}
