//! All logs, and the order in which they are trimmed. One lock covers them, and no I/O is done under it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use execd_budget::{LOGS, Reservation};
use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;

use super::block::Block;
use super::ring::Ring;
use super::throttle::ThrottleLock;

/// A finished log that never got more than this is trimmed last.
const SMALL_LOG_BYTES: u64 = 256 << 10;
const REGISTERED: &str = "a log is in the table until its last handle is dropped";

static TABLE: LazyLock<Mutex<LogTable>> = LazyLock::new(|| {
    Mutex::new(LogTable {
        logs: BTreeMap::new(),
        total: Group::default(),
        sessions: BTreeMap::new(),
        reservation: LOGS.charge(0),
        sequence: 0,
    })
});

pub fn table() -> MutexGuard<'static, LogTable> {
    TABLE.lock()
}

pub struct LogTable {
    logs: BTreeMap<u64, Entry>,
    total: Group,
    sessions: BTreeMap<Uuid, SessionLogs>,
    reservation: Reservation,
    /// Gives ids, and the order in which logs finish.
    sequence: u64,
}

struct Entry {
    ring: Ring,
    session: Option<Uuid>,
    finished: Option<u64>,
}

struct SessionLogs {
    group: Group,
    limit: u64,
    count: usize,
}

/// The lowest is trimmed first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Finished(u64),
    Running(Reverse<u64>),
    FinishedSmall(u64),
}

impl Entry {
    /// The log's rank and size, or `None` if it is empty.
    fn usage(&self) -> Option<(Rank, u64)> {
        let bytes = self.ring.held_bytes();
        let rank = match self.finished {
            None => Rank::Running(Reverse(bytes)),
            Some(sequence) if self.ring.end() <= SMALL_LOG_BYTES => Rank::FinishedSmall(sequence),
            Some(sequence) => Rank::Finished(sequence),
        };
        (bytes > 0).then_some((rank, bytes))
    }
}

/// Logs that share a limit.
#[derive(Default)]
struct Group {
    order: BTreeSet<(Rank, u64)>,
    bytes: u64,
    finished_small_bytes: u64,
    throttle_lock: ThrottleLock,
}

impl Group {
    fn replace(&mut self, id: u64, old: Option<(Rank, u64)>, new: Option<(Rank, u64)>) {
        let if_small = |rank, bytes| if matches!(rank, Rank::FinishedSmall(_)) { bytes } else { 0 };
        if let Some((rank, bytes)) = old {
            self.order.remove(&(rank, id));
            self.bytes -= bytes;
            self.finished_small_bytes -= if_small(rank, bytes);
        }
        if let Some((rank, bytes)) = new {
            self.order.insert((rank, id));
            self.bytes += bytes;
            self.finished_small_bytes += if_small(rank, bytes);
        }
    }

    /// The log to trim next and the bytes over `limit`, if there are any.
    fn next_to_trim(&self, limit: u64) -> Option<(u64, u64)> {
        let excess = self.bytes.checked_sub(limit).filter(|excess| *excess > 0)?;
        // Small logs are spared only up to half of the limit, or they would leave no room for new output.
        let lowest =
            if self.finished_small_bytes > limit / 2 { Rank::FinishedSmall(0) } else { Rank::Finished(0) };
        self.order.range((lowest, 0)..).next().map(|(_, id)| (*id, excess))
    }
}

impl LogTable {
    /// `session` comes with the limit for its logs, which counts only if this is the first of them.
    pub fn add(&mut self, ring: Ring, session: Option<(Uuid, u64)>) -> u64 {
        if let Some((session, limit)) = session {
            let first = || SessionLogs { group: Group::default(), limit, count: 0 };
            self.sessions.entry(session).or_insert_with(first).count += 1;
        }
        self.sequence += 1;
        self.logs.insert(self.sequence, Entry { ring, session: session.map(|(id, _)| id), finished: None });
        self.sequence
    }

    pub fn remove(&mut self, id: u64) {
        self.update(id, |ring| *ring = Ring::new(0));
        if let Some(session) = self.logs.remove(&id).expect(REGISTERED).session {
            let logs = self.sessions.get_mut(&session).expect(REGISTERED);
            logs.count -= 1;
            if logs.count == 0 {
                self.sessions.remove(&session);
            }
        }
    }

    pub fn ring(&self, id: u64) -> &Ring {
        &self.logs[&id].ring
    }

    /// The lock of the log's session, or else that of the host.
    pub fn throttle_lock(&self, id: u64) -> ThrottleLock {
        let group = self.logs[&id].session.map_or(&self.total, |session| &self.sessions[&session].group);
        group.throttle_lock.clone()
    }

    /// Returns the blocks that `bytes` have filled.
    pub fn append(&mut self, id: u64, bytes: &[u8]) -> Vec<Arc<Block>> {
        let (full, session) = self.change(id, |entry| {
            entry.finished = None;
            (entry.ring.append(bytes), entry.session)
        });
        self.trim(session);
        full
    }

    pub fn finish(&mut self, id: u64) {
        self.sequence += 1;
        let sequence = self.sequence;
        self.change(id, |entry| {
            entry.finished.get_or_insert(sequence);
            entry.ring.shrink_to_fit();
        });
    }

    /// `update` must not add output.
    pub fn update<T>(&mut self, id: u64, update: impl FnOnce(&mut Ring) -> T) -> T {
        let result = self.change(id, |entry| update(&mut entry.ring));
        self.update_reservation();
        result
    }

    pub fn set_session_limit(&mut self, session: Uuid, limit: u64) {
        if let Some(logs) = self.sessions.get_mut(&session) {
            logs.limit = limit;
            self.trim(Some(session));
        }
    }

    /// Keeps the log's groups up to date with what `change` does.
    fn change<T>(&mut self, id: u64, change: impl FnOnce(&mut Entry) -> T) -> T {
        let entry = self.logs.get_mut(&id).expect(REGISTERED);
        let old = entry.usage();
        let result = change(entry);
        let new = entry.usage();
        if old != new {
            self.total.replace(id, old, new);
            if let Some(logs) = entry.session.and_then(|session| self.sessions.get_mut(&session)) {
                logs.group.replace(id, old, new);
            }
        }
        result
    }

    /// The session goes first, since what it frees may spare its neighbours.
    fn trim(&mut self, session: Option<Uuid>) {
        loop {
            let own = session.map(|session| &self.sessions[&session]);
            let next = own.and_then(|logs| logs.group.next_to_trim(logs.limit));
            let Some((id, excess)) = next.or_else(|| self.total.next_to_trim(LOGS.limit())) else { break };
            self.change(id, |entry| entry.ring.trim_oldest(excess));
        }
        self.update_reservation();
    }

    fn update_reservation(&mut self) {
        match self.total.bytes.saturating_sub(self.reservation.amount()) {
            0 => self.reservation.shrink_to(self.total.bytes),
            growth => self.reservation.merge(LOGS.charge(growth)),
        }
    }
}
