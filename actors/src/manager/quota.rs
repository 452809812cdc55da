//! Ends the sessions whose layers outgrow their cap. A session at rest costs no scan, and one
//! that has ended is measured once more and then left alone.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use execd_sys::failpoint;
use futures_util::FutureExt;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use uuid::Uuid;

use crate::session::{Cause, Session, Shared, Status};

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
        watches.retain(|id, _| registry.is_monitored(id));
        for session in registry.monitored() {
            let meter = session.meter();
            let summary = session.summary();
            let is_due = match watches.get(&session.id()).unwrap_or(&Watch::AtRest(0)) {
                Watch::Scanning => false,
                Watch::DueAt(due) => *due <= Instant::now() || meter.estimate() > meter.max_bytes(),
                Watch::AtRest(activity) if *activity != summary.activity && meter.has_layers() => true,
                Watch::AtRest(_) => {
                    if summary.status != Status::Active {
                        registry.stop_monitoring(&session.id());
                    }
                    false
                }
            };
            if is_due {
                watches.insert(session.id(), Watch::Scanning);
                tokio::spawn(scan_and_report(session, myself.clone()));
            }
        }
        self.0.stored_bytes.store(self.0.frozen_bytes() + registry.stored_bytes(), Ordering::Relaxed);
        if let Some(store) = self.0.store().filter(|store| store.reserve.needs_filling()) {
            tokio::spawn(store.reserve.clone().fill());
        }
        Ok(())
    }
}

/// A scan that panics is repeated at the next tick.
async fn scan_and_report(session: Session, quota: ActorRef<Message>) {
    let watch = AssertUnwindSafe(scan(&session)).catch_unwind().await.ok().flatten();
    let _ = quota.cast(Message::Scanned(session.id(), watch.unwrap_or_else(|| Watch::DueAt(Instant::now()))));
}

async fn scan(session: &Session) -> Option<Watch> {
    failpoint::hit("scan");
    let (summary, meter) = (session.summary(), session.meter());
    let at_rest = !summary.working && !meter.has_writers().await;
    let began = Instant::now();
    let bytes = meter.try_scan().await.ok()?;
    session.trim_logs(bytes);
    if bytes > meter.max_bytes() {
        session.end(Cause::Quota);
    }
    Some(if at_rest {
        meter.note_idle(summary.activity);
        Watch::AtRest(summary.activity)
    } else {
        Watch::DueAt(began + began.elapsed() * REST_FACTOR)
    })
}
