//! Works out when a directory of the workspace was last moved into place, or given new attributes.
//!
//! Both set a directory's ctime and leave its mtime, and a move also changes the parent. But a commit
//! leaves the same traces on each directory that it writes in, and erases the earlier ones. So the
//! daemon remembers what it found before each commit. Without that record, it takes a commit for a move.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use xxhash_rust::xxh3::xxh3_128;

use crate::layer::ledger::Ledger;
use crate::layer::meta::{Meta, Time};

/// At least this many directories are remembered, and at most twice as many.
const KEPT_RECORDS: usize = 50_000;

static RECORDS: LazyLock<Mutex<Records>> = LazyLock::new(Mutex::default);

/// By the hash of the absolute path, so that all records have one size.
#[derive(Default)]
struct Records {
    newer: HashMap<u128, Record>,
    older: HashMap<u128, Record>,
}

#[derive(Clone, Copy)]
struct Record {
    history: History,
    /// When the commit had finished with the directory.
    until: Time,
}

/// The latest time at which each thing can have happened to a directory.
#[derive(Clone, Copy)]
pub struct History {
    /// Absent for one that a commit is making.
    inode: Option<u64>,
    pub changed: Time,
    /// Any change that was not a commit's.
    changed_outside: Time,
    /// A move, or a change of attributes.
    pub changed_itself: Time,
    pub moved: Time,
}

fn records() -> MutexGuard<'static, Records> {
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn key(path: &Path) -> u128 {
    xxh3_128(path.as_os_str().as_encoded_bytes())
}

impl History {
    /// `path` is absolute. The workspace's root has no `parent`.
    pub fn read(path: &Path, meta: &Meta, parent: Option<&Self>, ledger: &Ledger) -> Self {
        let (changed, changed_itself) = (ledger.last_change(meta), ledger.last_own_change(meta));
        let moved = parent.map_or(Time::ALWAYS, |parent| changed_itself.min(parent.changed_outside));
        let shown =
            Self { inode: Some(meta.inode), changed, changed_outside: changed, changed_itself, moved };
        let record = {
            let (records, key) = (records(), key(path));
            records.newer.get(&key).or_else(|| records.older.get(&key)).copied()
        };
        let Some(Record { history, until }) = record.filter(|record| meta.born <= Some(record.until)) else {
            return shown;
        };
        if history.inode.is_some_and(|inode| inode != meta.inode) {
            let moved = parent.map_or(Time::ALWAYS, |parent| changed.min(parent.changed));
            return Self { changed_itself: changed_itself.max(moved), moved, ..shown };
        }
        if meta.latest_ctime() <= until {
            return Self { inode: shown.inode, ..history };
        }
        if meta.changed <= until {
            // In the second of the commit. It is still the same directory, but its entries may have changed.
            return Self { changed_itself: history.changed_itself, moved: history.moved, ..shown };
        }
        Self {
            changed_itself: changed_itself.max(history.changed_itself),
            moved: moved.max(history.moved),
            ..shown
        }
    }

    /// For a directory that a commit makes.
    pub fn made(at: Time) -> Self {
        Self { inode: None, changed: at, changed_outside: Time::ALWAYS, changed_itself: at, moved: at }
    }

    /// Remembers this for the directory at the absolute `path`, unless it changes after `until`.
    pub fn record(self, path: &Path, until: Time) {
        let mut records = records();
        if records.newer.len() >= KEPT_RECORDS {
            records.older = std::mem::take(&mut records.newer);
        }
        records.newer.insert(key(path), Record { history: self, until });
    }
}
