//! Ends the sessions whose layers outgrow their cap. An idle session costs nothing, and one
//! that has ended is measured once more and then left alone.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use execd_sys::failpoint;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::session::{Cause, Session, Shared, Status};

const TICK: Duration = Duration::from_millis(250);
/// The time between scans of a layer, as a multiple of how long its last scan took. A layer whose
/// estimate passes its cap is scanned sooner.
const SCAN_INTERVAL_FACTOR: u32 = 10;
/// A restart finds all its retained sessions at once, and each scan takes a thread. Nothing writes to
/// their layers, so they can wait.
static SCANS_OF_ENDED: Semaphore = Semaphore::const_new(4);

pub enum Message {
    Tick,
    Scanned(Uuid, ScanState),
}

/// A session that has been found idle has none.
pub enum ScanState {
    /// It is scanned unless nothing can have written since its last scan.
    Unknown,
    Scanning,
    DueAt(Instant),
}

pub struct Quota(pub Arc<Shared>);

impl Actor for Quota {
    type Msg = Message;
    type State = HashMap<Uuid, ScanState>;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Message>, (): ()) -> Result<Self::State, ActorProcessingErr> {
        myself.send_interval(TICK, || Message::Tick);
        // After a panic, there are sessions already.
        Ok(self.0.registry.monitored().iter().map(|session| (session.id(), ScanState::Unknown)).collect())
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
        for id in registry.take_changed() {
            states.entry(id).or_insert(ScanState::Unknown);
        }
        states.retain(|id, state| {
            let Some(session) = registry.get_monitored(id) else { return false };
            let meter = session.meter();
            // Read first, so that an end that comes now is not taken as measured.
            let has_ended = session.summary().status != Status::Active;
            let is_due = match state {
                ScanState::Scanning => false,
                ScanState::DueAt(due) => *due <= Instant::now() || meter.estimate() > meter.max_bytes(),
                ScanState::Unknown if !meter.is_idle() && meter.has_layers() => true,
                ScanState::Unknown => {
                    if has_ended {
                        registry.stop_monitoring(id);
                    }
                    return false;
                }
            };
            if is_due {
                *state = ScanState::Scanning;
                tokio::spawn(scan_and_report(session, myself.clone()));
            }
            true
        });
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
    let has_ended = session.summary().status != Status::Active;
    let _permit = OptionFuture::from(has_ended.then(|| SCANS_OF_ENDED.acquire())).await;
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
        ScanState::Unknown
    } else {
        ScanState::DueAt(began + began.elapsed() * SCAN_INTERVAL_FACTOR)
    })
}
