//! Works out when a directory of the workspace was last moved into place, or given new attributes.
//!
//! Moving a directory changes no timestamp of the files in it, so their own ctimes would miss that
//! conflict. The directory shows it: a move or a chmod sets its ctime and leaves its mtime, and a move
//! also changes its parent.
//!
//! But a commit leaves the same timestamps on each directory that it writes in, and overwrites the
//! earlier ones. So the daemon remembers, in memory and for all sessions, the [`History`] that each
//! directory had before a commit. Without that record, as after a restart, a commit is taken for a move.

use std::io;
use std::path::Path;

use execd_sys::fs::{Meta, Time};
use rustix::fs::FileType;

use super::recent::{RecentPaths, hash};
use crate::directory::{Directory, Need};
use crate::layer::Layer;
use crate::ledger::Ledger;

/// Bounds on `note_directories`, which runs often and holds two fds for each level.
const MAX_NOTED: usize = 4096;
const MAX_NOTED_DEPTH: usize = 16;

static RECORDS: RecentPaths<Record> = RecentPaths::new();

#[derive(Clone, Copy)]
struct Record {
    history: History,
    /// When the commit had finished with the directory. A later ctime is someone else's change.
    until: Time,
    /// When the directory was last found at its path.
    seen_at: Time,
}

/// For each kind of change to a directory, the latest time at which it can have happened.
#[derive(Clone, Copy)]
pub struct History {
    /// Absent for one that a commit is making.
    inode: Option<u64>,
    /// Any change.
    pub changed: Time,
    /// Any change that was not a commit's.
    changed_outside: Time,
    /// A move, or a change of attributes.
    pub changed_itself: Time,
    pub moved: Time,
    /// The removal of one of its entries.
    pub lost_entry: Time,
}

impl History {
    /// From the directory's timestamps, corrected by its record if there is one.
    /// `path` is absolute. The workspace's root has no `parent`.
    pub fn read(path: &Path, meta: &Meta, parent: Option<&Self>, ledger: &Ledger) -> Self {
        let changed = ledger.last_change(meta);
        let changed_itself = ledger.last_own_change(meta);
        let moved = parent.map_or(Time::MIN, |parent| changed_itself.min(parent.changed_outside));
        let from_timestamps = Self {
            inode: Some(meta.inode),
            changed,
            changed_outside: changed,
            lost_entry: changed,
            changed_itself,
            moved,
        };
        let Some(Record { history, until, .. }) =
            RECORDS.get(hash(path)).filter(|record| record.applies_to(meta))
        else {
            return from_timestamps;
        };
        let history = history.without_undos(ledger);
        if history.inode.is_some_and(|inode| inode != meta.inode) {
            let moved = parent.map_or(Time::MIN, |parent| changed.min(parent.changed));
            return Self { changed_itself: changed_itself.max(moved), moved, ..from_timestamps };
        }
        if meta.latest_ctime() <= until {
            return Self { inode: from_timestamps.inode, ..history };
        }
        if meta.ctime <= until {
            // In the second of the commit. It is still the same directory, but its entries may have changed.
            return Self { changed_itself: history.changed_itself, moved: history.moved, ..from_timestamps };
        }
        // The same inode and btime prove that it is the recorded directory, so a newer ctime is no move.
        let is_same_directory = history.inode == Some(meta.inode) && meta.btime.is_some();
        Self {
            changed_itself: changed_itself.max(history.changed_itself),
            moved: if is_same_directory { history.moved } else { moved.max(history.moved) },
            ..from_timestamps
        }
    }

    /// A record that `note_directories` made after a restart has the times of an undo, like any others.
    fn without_undos(self, ledger: &Ledger) -> Self {
        Self {
            inode: self.inode,
            changed: ledger.unless_undo(self.changed),
            changed_outside: ledger.unless_undo(self.changed_outside),
            changed_itself: ledger.unless_undo(self.changed_itself),
            moved: ledger.unless_undo(self.moved),
            lost_entry: ledger.unless_undo(self.lost_entry),
        }
    }

    /// For a directory that a commit makes.
    pub fn made(at: Time) -> Self {
        Self {
            inode: None,
            changed: at,
            changed_outside: Time::MIN,
            lost_entry: Time::MIN,
            changed_itself: at,
            moved: at,
        }
    }

    /// Remembers this for the directory at the absolute `path`, unless it changes after `until`.
    pub fn record(self, path: &Path, until: Time) {
        RECORDS.update(hash(path), |_| Record { history: self, until, seen_at: until });
    }
}

impl Record {
    /// False for a directory that was created after the record, whose own timestamps are then right.
    fn applies_to(&self, meta: &Meta) -> bool {
        meta.btime <= Some(self.seen_at)
    }
}

impl Layer {
    /// Remembers which directories of the workspace the session has written in. A directory that takes
    /// the place of one, and then gains or loses an entry, has no other trace of its move.
    pub fn note_directories(&self) {
        if !self.is_stored()
            && let (Ok(upper), Ok(workspace)) = (self.open_level(0), self.origin.lower.open())
        {
            let mut remaining = MAX_NOTED;
            // If this fails, a commit goes by the timestamps alone.
            let _ =
                note_tree(&upper, &workspace, &self.origin.workspace, None, MAX_NOTED_DEPTH, &mut remaining);
        }
    }
}

fn note_tree(
    upper: &Directory,
    lower: &Directory,
    path: &Path,
    parent: Option<&History>,
    depth: usize,
    remaining: &mut usize,
) -> io::Result<()> {
    let now = Time::mark();
    let meta = lower.meta()?;
    let history = History::read(path, &meta, parent, &Ledger::default());
    // A commit may be running, so no history that one has recorded is replaced.
    RECORDS.update(hash(path), |record| match record.filter(|record| record.applies_to(&meta)) {
        None => Record { history, until: now, seen_at: now },
        Some(record) if record.history.inode == Some(meta.inode) => {
            Record { seen_at: now.max(record.seen_at), ..record }
        }
        Some(record) if record.history.inode.is_none() && meta.ctime <= record.until => {
            Record { history: History { inode: Some(meta.inode), ..record.history }, ..record }
        }
        Some(record) => record,
    });
    for (name, kind) in upper.entries()? {
        if matches!(kind, FileType::Directory | FileType::Unknown)
            && depth > 0
            && *remaining > 0
            && let Some(lower) = lower.child(&name, Need::Read)?
            && let Some(upper) = upper.child(&name, Need::Read)?
        {
            *remaining -= 1;
            note_tree(&upper, &lower, &path.join(name), Some(&history), depth - 1, remaining)?;
        }
    }
    Ok(())
}
