//! Ends the sessions whose layers outgrow their cap. A session at rest costs no scan.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorProcessingErr, ActorRef};
use uuid::Uuid;

use crate::Session;
use crate::session::Cause;
use crate::sessions::Shared;

const TICK: Duration = Duration::from_millis(250);
/// A large layer rests this many times as long as its scan took, unless its disk fills meanwhile.
const REST_FACTOR: u32 = 10;

pub enum Message {
    Tick,
    Scanned(Uuid, Watch),
}

pub enum Watch {
    Scanning,
    /// Nothing can have written since the session's `activity` had this value.
    AtRest(u64),
    DueAt(Instant),
}

pub struct Quota(pub Arc<Shared>);

impl Actor for Quota {
    type Msg = Message;
    type State = HashMap<Uuid, Watch>;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Message>, (): ()) -> Result<Self::State, ActorProcessingErr> {
        myself.send_interval(TICK, || Message::Tick);
        Ok(HashMap::new())
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        watches: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        if let Message::Scanned(id, watch) = message {
            watches.insert(id, watch);
            return Ok(());
        }
        let registry = &self.0.registry;
        watches.retain(|id, _| registry.contains_key(id));
        let mut stored_bytes = self.0.frozen_bytes();
        for session in registry.iter().filter(|session| session.meter().has_layers()) {
            let meter = session.meter();
            stored_bytes += meter.stored_bytes();
            let is_due = match watches.get(&session.id()).unwrap_or(&Watch::AtRest(0)) {
                Watch::Scanning => false,
                Watch::AtRest(activity) => *activity != session.summary().activity,
                Watch::DueAt(due) => *due <= Instant::now() || meter.estimate() > meter.max_bytes(),
            };
            if is_due {
                watches.insert(session.id(), Watch::Scanning);
                tokio::spawn(scan(session.clone(), myself.clone()));
            }
        }
        self.0.stored_bytes.store(stored_bytes, Ordering::Relaxed);
        Ok(())
    }
}

async fn scan(session: Session, quota: ActorRef<Message>) {
    let (summary, meter) = (session.summary(), session.meter());
    let at_rest = !summary.working && !meter.has_writers().await;
    let began = Instant::now();
    if meter.scan().await > meter.max_bytes() {
        session.end(Cause::Quota);
    }
    let watch = if at_rest {
        meter.note_idle(summary.activity);
        Watch::AtRest(summary.activity)
    } else {
        Watch::DueAt(began + began.elapsed() * REST_FACTOR)
    };
    drop(quota.cast(Message::Scanned(session.id(), watch)));
}
