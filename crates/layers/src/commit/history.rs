//! Works out when a directory of the workspace was last moved into place, or given new attributes.
//!
//! Both set a directory's ctime and leave its mtime, and a move also changes the parent. But a commit
//! leaves the same traces on each directory that it writes in, and erases the earlier ones. So the
//! daemon remembers what it found before each commit. Without that record, it takes a commit for a move.

use std::io;
use std::path::Path;

use rustix::fs::FileType;

use super::recent::{Recent, hash};
use crate::directory::{Directory, Need};
use crate::layer::Layer;
use crate::ledger::Ledger;
use crate::meta::{Meta, Time};

/// Bounds on `note_directories`, which runs often and holds two descriptors for each level.
const MAX_NOTED: usize = 4096;
const MAX_NOTED_DEPTH: usize = 16;

static RECORDS: Recent<Record> = Recent::new();

#[derive(Clone, Copy)]
struct Record {
    history: History,
    /// When the commit had finished with the directory.
    until: Time,
    /// When the directory was last found at its path.
    seen_at: Time,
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
    pub lost_entry: Time,
}

impl History {
    /// `path` is absolute. The workspace's root has no `parent`.
    pub fn read(path: &Path, meta: &Meta, parent: Option<&Self>, ledger: &Ledger) -> Self {
        let (changed, changed_itself) = (ledger.last_change(meta), ledger.last_own_change(meta));
        let moved = parent.map_or(Time::ALWAYS, |parent| changed_itself.min(parent.changed_outside));
        let shown = Self {
            inode: Some(meta.inode),
            changed,
            changed_outside: changed,
            lost_entry: changed,
            changed_itself,
            moved,
        };
        let Some(Record { history, until, .. }) =
            RECORDS.get(hash(path)).filter(|record| record.tells_of(meta))
        else {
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
        Self {
            inode: None,
            changed: at,
            changed_outside: Time::ALWAYS,
            lost_entry: Time::ALWAYS,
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
    /// A directory that was made since has its own times to speak for it.
    fn tells_of(&self, meta: &Meta) -> bool {
        meta.born <= Some(self.seen_at)
    }
}

impl Layer {
    /// Remembers which directories of the workspace the session has written in. A directory that takes
    /// the place of one, and then gains or loses an entry, has no other trace of its move.
    pub fn note_directories(&self) {
        if let (Ok(upper), Ok(workspace)) = (self.open_level(0), self.open_workspace(Need::Read)) {
            let mut room = MAX_NOTED;
            // After a failure, file times decide.
            let _ = note_tree(&upper, &workspace, &self.origin.workspace, None, MAX_NOTED_DEPTH, &mut room);
        }
    }
}

fn note_tree(
    upper: &Directory,
    lower: &Directory,
    path: &Path,
    parent: Option<&History>,
    depth: usize,
    room: &mut usize,
) -> io::Result<()> {
    let now = Time::mark();
    let meta = lower.meta()?;
    let history = History::read(path, &meta, parent, &Ledger::default());
    // A commit may be at work, so no history that one has recorded is replaced.
    RECORDS.update(hash(path), |record| match record.filter(|record| record.tells_of(&meta)) {
        None => Record { history, until: now, seen_at: now },
        Some(record) if record.history.inode == Some(meta.inode) => {
            Record { seen_at: now.max(record.seen_at), ..record }
        }
        Some(record) if record.history.inode.is_none() && meta.changed <= record.until => {
            Record { history: History { inode: Some(meta.inode), ..record.history }, ..record }
        }
        Some(record) => record,
    });
    for (name, kind) in upper.entries()? {
        if matches!(kind, FileType::Directory | FileType::Unknown)
            && depth > 0
            && *room > 0
            && let Some(lower) = lower.child(&name, Need::Read)?
            && let Some(upper) = upper.child(&name, Need::Read)?
        {
            *room -= 1;
            note_tree(&upper, &lower, &path.join(name), Some(&history), depth - 1, room)?;
        }
    }
    Ok(())
}
