//! All isolated sessions, indexed so that periodic work does not grow with the number that are idle or have ended.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use dashmap::DashSet;
use execd_budget::Reservation;
use parking_lot::{Mutex, RwLock};
use uuid::Uuid;

use super::{Session, Status};
use crate::registry::Registry;

#[derive(Default)]
pub struct SessionRegistry {
    sessions: Registry<Session>,
    /// The active sessions, and ended ones until their layers have been measured.
    monitored: Registry<Session>,
    /// The monitored sessions whose activity has grown since the quota actor last asked.
    changed: DashSet<Uuid>,
    /// No active session expires before this. It is `None` if none will.
    earliest_expiry: RwLock<Option<Instant>>,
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
        let summary = session.summary();
        self.note_change(id);
        self.note_expiry(summary.expires);
        // A session that was found on disk, or that died while it started, is retained from the outset.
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

    pub fn get_monitored(&self, id: &Uuid) -> Option<Session> {
        self.monitored.get(id)
    }

    /// Call it after publishing a summary whose `activity` has grown.
    pub fn note_change(&self, id: Uuid) {
        self.changed.insert(id);
    }

    pub fn take_changed(&self) -> Vec<Uuid> {
        let mut ids = Vec::new();
        self.changed.retain(|id| {
            ids.push(*id);
            false
        });
        ids
    }

    /// Call it after publishing a summary with this `expires`.
    pub fn note_expiry(&self, expires: Option<Instant>) {
        let is_earliest =
            |earliest: Option<Instant>| expires.is_some_and(|at| earliest.is_none_or(|other| at < other));
        if is_earliest(*self.earliest_expiry.read()) {
            let mut earliest = self.earliest_expiry.write();
            if is_earliest(*earliest) {
                *earliest = expires;
            }
        }
    }

    /// For an ended session whose layers have been measured.
    pub fn stop_monitoring(&self, id: &Uuid) {
        self.monitored.remove(id);
    }

    /// The sessions that have been idle for too long, and the ended ones whose retention is over.
    pub fn expired(&self, now: Instant) -> Vec<Session> {
        let may_be_idle = self.earliest_expiry.write().take_if(|at| *at <= now).is_some();
        let mut expired = if may_be_idle { self.monitored() } else { Vec::new() };
        expired.retain(|session| {
            let expires = session.summary().expires;
            self.note_expiry(expires);
            expires.is_some_and(|at| at <= now)
        });
        let retained = self.retained.lock();
        let over = retained.by_expiry.range(..=(now, Uuid::max()));
        expired.extend(over.filter_map(|(_, id)| self.sessions.get(id)));
        expired
    }

    /// The size of all sessions' upper layers on disk, as last measured.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.load(Relaxed)
    }
}
