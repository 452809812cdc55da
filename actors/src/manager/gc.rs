//! Ends idle sessions, and removes ended ones whose retention is over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::session::{Cause, Session, Shared};

const TICK: Duration = Duration::from_millis(250);

pub struct Gc(pub Arc<Shared>);

impl Actor for Gc {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        myself.send_interval(TICK, || ());
        Ok(())
    }

    async fn handle(&self, _: ActorRef<()>, (): (), (): &mut ()) -> Result<(), ActorProcessingErr> {
        let now = Instant::now();
        let registry = &self.0.registry;
        let is_due = |session: &Session| session.summary().expires.is_some_and(|at| at <= now);
        for session in registry.monitored().into_iter().chain(registry.expired(now)).filter(is_due) {
            // The session checks again: a run may be ahead of this message.
            session.end(Cause::Expired);
        }
        Ok(())
    }
}
