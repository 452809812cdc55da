//! Ends the sessions whose layers outgrow their cap. An idle session costs no scan, and one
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
/// The time between scans of a layer, as a multiple of how long its last scan took. A layer whose
/// estimate passes its cap is scanned sooner.
const SCAN_INTERVAL_FACTOR: u32 = 10;

pub enum Message {
    Tick,
    Scanned(Uuid, ScanState),
}

pub enum ScanState {
    Scanning,
    /// Nothing can have written since the session's `activity` had this value.
    Idle(u64),
    DueAt(Instant),
}

pub struct Quota(pub Arc<Shared>);

impl Actor for Quota {
    type Msg = Message;
    type State = HashMap<Uuid, ScanState>;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Message>, (): ()) -> Result<Self::State, ActorProcessingErr> {
        myself.send_interval(TICK, || Message::Tick);
        Ok(HashMap::new())
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        states: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        if let Message::Scanned(id, state) = message {
            states.insert(id, state);
            return Ok(());
        }
        let registry = &self.0.registry;
        states.retain(|id, _| registry.is_monitored(id));
        for session in registry.monitored() {
            let meter = session.meter();
            let summary = session.summary();
            let is_due = match states.get(&session.id()).unwrap_or(&ScanState::Idle(0)) {
                ScanState::Scanning => false,
                ScanState::DueAt(due) => *due <= Instant::now() || meter.estimate() > meter.max_bytes(),
                ScanState::Idle(activity) if *activity != summary.activity && meter.has_layers() => true,
                ScanState::Idle(_) => {
                    if summary.status != Status::Active {
                        registry.stop_monitoring(&session.id());
                    }
                    false
                }
            };
            if is_due {
                states.insert(session.id(), ScanState::Scanning);
                tokio::spawn(scan_and_report(session, myself.clone()));
            }
        }
        self.0.stored_bytes.store(self.0.lower_bytes() + registry.stored_bytes(), Ordering::Relaxed);
        if let Some(store) = self.0.store().filter(|store| store.reserve.needs_filling()) {
            tokio::spawn(store.reserve.clone().fill());
        }
        Ok(())
    }
}

/// A scan that panics is repeated at the next tick.
async fn scan_and_report(session: Session, quota: ActorRef<Message>) {
    let state = AssertUnwindSafe(scan(&session)).catch_unwind().await.ok().flatten();
    let _ =
        quota.cast(Message::Scanned(session.id(), state.unwrap_or_else(|| ScanState::DueAt(Instant::now()))));
}

async fn scan(session: &Session) -> Option<ScanState> {
    failpoint::hit("scan");
    let summary = session.summary();
    let meter = session.meter();
    let is_idle = !summary.working && !meter.has_writers().await;
    let began = Instant::now();
    let bytes = meter.try_scan().await.ok()?;
    session.trim_logs(bytes);
    if bytes > meter.max_bytes() {
        session.end(Cause::Quota);
    }
    Some(if is_idle {
        meter.note_idle(summary.activity);
        ScanState::Idle(summary.activity)
    } else {
        ScanState::DueAt(began + began.elapsed() * SCAN_INTERVAL_FACTOR)
    })
}
