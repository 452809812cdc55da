//! The conflict baseline of each path: the time after which someone else's change to it is a conflict.
//! `commit/conflict.rs` makes the comparison.
//!
//! A path's baseline is the latest of three times: the start of the session, its last reset, and its last
//! commit of that very path. A commit of other paths does not move it, because the session may still
//! hold an older copy. A rollback brings back older copies, and their older baselines with them.
//!
//! A commit also changes the ctime of what it writes, which hides who changed it before. So for each such
//! entry this keeps the time of the commit and of the last foreign change (by anyone else) before it.
//!
//! `Baselines` follows the ledger in its file, so it is part of the state directory's format.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use execd_sys::fs::{Meta, Time};
use serde::{Deserialize, Serialize};

use crate::copy::digest;
use crate::directory::Directory;
use crate::fingerprint::Fingerprint;
use crate::git_index::IndexDigest;
use crate::ledger::{covering, sort_key};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Baselines {
    reset_at: Option<Time>,
    /// The trees that a rollback brought back from before `reset_at`, by `sort_key`, with their baselines.
    revived: BTreeMap<Vec<u8>, Time>,
    /// The files that the session committed, and the directories that it made or gave attributes.
    writes: BTreeMap<OsString, Write>,
    /// The directories that its commits changed in any way.
    directories: BTreeMap<OsString, OwnChange>,
    /// By inode, the files that lost another of their names to its commits. That changes their ctime.
    unlinked: BTreeMap<u64, OwnChange>,
    /// The times of its commits that removed files.
    removals: BTreeSet<Time>,
    /// What each git index staged when the session last committed it.
    indexes: BTreeMap<OsString, IndexDigest>,
    /// When it last committed refs, or the removal of objects, in each git directory.
    repositories: BTreeMap<OsString, Time>,
}

/// A change that the session's own commit made, which overwrote the earlier ctime.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct OwnChange {
    at: Time,
    /// The last change by someone else before it.
    foreign: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Write {
    change: OwnChange,
    /// The time of the write, unless a rollback has brought back an older version.
    baseline: Time,
    /// The fingerprint and digest of the committed file. Absent for a directory, and in a ledger of 0.1.1.
    file: Option<(Fingerprint, u128)>,
}

impl Baselines {
    /// For a ledger of 0.1.1, which has none. `puts` are the paths that it committed, with their times.
    pub fn from_old_ledger(
        reset_at: Option<Time>,
        revived: BTreeMap<Vec<u8>, Time>,
        puts: impl Iterator<Item = (OsString, Time)>,
    ) -> Self {
        let write = |at| Write { change: OwnChange { at, foreign: Time::MIN }, baseline: at, file: None };
        Self {
            reset_at,
            revived,
            writes: puts.map(|(path, at)| (path, write(at))).collect(),
            ..Self::default()
        }
    }

    /// The baselines after a reset at `now`. The writes of this very second stay, since whole-second
    /// timestamps cannot date them before the reset.
    pub fn reset(mut self, now: Time) -> Self {
        self.writes.retain(|_, write| write.change.at.0 >= now.0);
        self.directories.retain(|_, own| own.at.0 >= now.0);
        Self { reset_at: Some(now), writes: self.writes, directories: self.directories, ..Self::default() }
    }

    pub fn is_blank(&self) -> bool {
        self.reset_at.is_none() && self.writes.is_empty() && self.directories.is_empty()
    }

    /// The baseline of `path`, for a session that started at `began`.
    pub fn of(&self, path: &Path, began: Time) -> Time {
        let written = self.writes.get(path.as_os_str()).map_or(Time::MIN, |write| write.baseline);
        began.max(self.of_tree(path)).max(written)
    }

    /// The baseline of whatever the session has not committed at or below `path`.
    pub fn of_tree(&self, path: &Path) -> Time {
        covering(&self.revived, path).copied().or(self.reset_at).unwrap_or(Time::MIN)
    }

    /// The baseline of the refs and objects in the git directory at `path`.
    pub fn of_repository(&self, path: &Path, began: Time) -> Time {
        let entries = ["refs", "packed-refs", "objects"].map(|name| path.join(name));
        let revived = entries.iter().filter_map(|entry| self.revived_below(entry)).min();
        let committed = self.repositories.get(path.as_os_str()).copied().unwrap_or(Time::MIN);
        began.max(revived.unwrap_or_else(|| self.of_tree(path))).max(committed)
    }

    /// The oldest baseline of what a rollback brought back at or below `path`.
    fn revived_below(&self, path: &Path) -> Option<Time> {
        let key = sort_key(path);
        let below = self.revived.range(key.clone()..).take_while(|(other, _)| other.starts_with(&key));
        below.map(|(_, baseline)| *baseline).min()
    }

    pub fn index(&self, path: &Path) -> Option<IndexDigest> {
        self.indexes.get(path.as_os_str()).copied()
    }

    pub fn is_own_removal(&self, at: Time) -> bool {
        self.removals.contains(&at)
    }

    /// For a rollback to a checkpoint whose baselines were `then`. `held` has the checkpoint's `of_tree`
    /// for each path that its layers hold.
    pub fn rewind(&mut self, mut held: BTreeMap<Vec<u8>, Time>, then: &Self) {
        for (path, write) in &then.writes {
            if covering(&held, path.as_ref()).is_some() {
                self.writes.entry(path.clone()).or_insert_with(|| write.clone());
            }
        }
        for (path, write) in &mut self.writes {
            let is_held = covering(&held, path.as_ref()).is_some();
            let is_directory = self.directories.contains_key(path) && write.file.is_none();
            write.baseline =
                if is_held && !is_directory { then.of(path.as_ref(), Time::MIN) } else { write.change.at };
        }
        held.retain(|_, baseline| Some(*baseline) < self.reset_at);
        self.revived = held;
        self.repositories = then.repositories.clone();
    }

    /// If the workspace's file is still the one that the session committed, returns the last foreign change
    /// before that commit.
    pub fn before_own_put(
        &self,
        parent: &Directory,
        name: &OsStr,
        path: &Path,
        meta: &Meta,
    ) -> io::Result<Option<Time>> {
        let Some(Write { change, file, .. }) = self.writes.get(path.as_os_str()) else { return Ok(None) };
        let is_untouched = meta.latest_ctime() <= change.at;
        let is_own = match file {
            // A whole-second ctime may hide a write, and a link changes it without one.
            Some((put, content)) => {
                *put == meta.into() && (is_untouched || digest(parent, name, meta)? == *content)
            }
            None => is_untouched,
        };
        Ok(is_own.then_some(change.foreign))
    }

    /// The earliest time at which another file can have taken the place of one that the session put.
    pub fn after_own_put(&self, path: &Path) -> Time {
        let put = self.writes.get(path.as_os_str()).filter(|write| write.file.is_some());
        put.map_or(Time::MIN, |write| write.change.at.next())
    }

    /// As `before_own_put`, if the file's last change was that the session removed another of its names.
    pub fn before_own_unlink(&self, meta: &Meta) -> Option<Time> {
        self.unlinked.get(&meta.inode).filter(|own| meta.latest_ctime() <= own.at).map(|own| own.foreign)
    }

    /// The last foreign change to a directory. `changed` is its last change by anyone, this session included.
    pub fn foreign_directory_change(&self, path: &Path, changed: Time) -> Time {
        self.directories
            .get(path.as_os_str())
            .filter(|own| changed <= own.at)
            .map_or(changed, |own| own.foreign)
    }

    /// When the session last committed anything in this directory.
    pub fn last_commit_in(&self, path: &Path) -> Time {
        self.directories.get(path.as_os_str()).map_or(Time::MIN, |own| own.at)
    }

    pub fn note_write(&mut self, path: &Path, at: Time, foreign: Time, file: Option<(Fingerprint, u128)>) {
        let change = OwnChange { at, foreign: foreign.min(at) };
        self.writes.insert(path.into(), Write { change, baseline: at, file });
    }

    pub fn note_directory_change(&mut self, path: &Path, at: Time, foreign: Time) {
        self.directories.insert(path.into(), OwnChange { at, foreign: foreign.min(at) });
    }

    pub fn note_unlink(&mut self, inode: u64, at: Time, foreign: Time) {
        self.unlinked.insert(inode, OwnChange { at, foreign });
    }

    /// `staged` is absent if the file is no index any more.
    pub fn note_index(&mut self, path: &Path, staged: Option<IndexDigest>) {
        self.indexes.remove(path.as_os_str());
        self.indexes.extend(staged.map(|staged| (path.into(), staged)));
    }

    pub fn note_repository(&mut self, path: &Path, at: Time) {
        self.repositories.insert(path.into(), at);
    }

    pub fn note_removals(&mut self, at: Time) {
        self.removals.insert(at);
    }

    pub fn note_removal(&mut self, path: &Path) {
        self.writes.remove(path.as_os_str());
        self.directories.remove(path.as_os_str());
    }
}
