//! All isolated sessions, indexed so that periodic work does not grow with the number that have ended.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use execd_budget::Reservation;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{Session, Status};
use crate::registry::Registry;

#[derive(Default)]
pub struct SessionRegistry {
    sessions: Registry<Session>,
    /// The active sessions, and ended ones until their layers have been measured.
    monitored: Registry<Session>,
    retained: Mutex<Retained>,
    stored_bytes: Arc<AtomicU64>,
}

/// The sessions that have ended.
#[derive(Default)]
struct Retained {
    by_id: HashMap<Uuid, (Instant, Reservation)>,
    by_expiry: BTreeSet<(Instant, Uuid)>,
}

impl Retained {
    fn remove(&mut self, id: Uuid) -> Option<Reservation> {
        let (expires, reservation) = self.by_id.remove(&id)?;
        self.by_expiry.remove(&(expires, id));
        Some(reservation)
    }
}

impl SessionRegistry {
    pub fn insert(&self, id: Uuid, session: Session) {
        session.meter().add_to(self.stored_bytes.clone());
        self.monitored.insert(id, session.clone(), None);
        self.sessions.insert(id, session.clone(), None);
        // A session that was found on disk, or that died while it started, is retained from the outset.
        let summary = session.summary();
        if summary.status != Status::Active {
            self.retain(id, summary.expires.unwrap_or_else(Instant::now));
        }
    }

    /// Notes that a session has ended, and is kept until `expires`.
    pub fn retain(&self, id: Uuid, expires: Instant) {
        let mut retained = self.retained.lock();
        if self.sessions.contains(&id) {
            let reservation =
                retained.remove(id).unwrap_or_else(|| execd_budget::RETAINED_SESSIONS.charge(1));
            retained.by_id.insert(id, (expires, reservation));
            retained.by_expiry.insert((expires, id));
        }
    }

    pub fn remove(&self, id: &Uuid) -> Option<Session> {
        let session = self.sessions.remove(id)?.value;
        self.monitored.remove(id);
        self.retained.lock().remove(*id);
        session.meter().remove_from_total();
        Some(session)
    }

    pub fn contains(&self, id: &Uuid) -> bool {
        self.sessions.contains(id)
    }

    pub fn find(&self, id: &str) -> Option<Session> {
        self.sessions.find(id)
    }

    pub fn list(&self) -> Vec<Session> {
        self.sessions.list()
    }

    /// The active sessions, and those that have only just ended.
    pub fn monitored(&self) -> Vec<Session> {
        self.monitored.list()
    }

    pub fn is_monitored(&self, id: &Uuid) -> bool {
        self.monitored.contains(id)
    }

    /// For an ended session whose layers have been measured.
    pub fn stop_monitoring(&self, id: &Uuid) {
        self.monitored.remove(id);
    }

    /// The ended sessions whose retention is over.
    pub fn expired(&self, now: Instant) -> Vec<Session> {
        let retained = self.retained.lock();
        retained.by_expiry.range(..=(now, Uuid::max())).filter_map(|(_, id)| self.sessions.get(id)).collect()
    }

    /// The size of all sessions' upper layers on disk, as last measured.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.load(Relaxed)
    }
}
