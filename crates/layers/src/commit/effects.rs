//! Records what a commit does to the workspace's timestamps, so that later commits do not take it for an
//! edit or a move by someone else.
//!
//! The planner collects [`Effects`]. The commit then stores them in two places: in the session's
//! baselines, for its own later commits, and in the daemon's memory, for those of other sessions.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fs::Time;

use super::git::Repositories;
use super::history::History;
use super::recent::{RecentPaths, hash};
use super::step::Step;
use crate::baseline::Baselines;
use crate::ledger::Ledger;

/// When a commit last removed the file at each path. Nothing in the workspace says that there was one.
static REMOVALS: RecentPaths<Time> = RecentPaths::new();

/// When a commit last removed the file at this absolute path, if the daemon remembers.
pub fn last_removal(path: &Path) -> Option<Time> {
    REMOVALS.get(hash(path))
}

/// What one commit changes. Each `Time` in it is that of the last foreign change before the commit.
#[derive(Default)]
pub struct Effects {
    /// One for each `Step::Put`, in the order of their slots, with the file's digest.
    pub puts: Vec<(PathBuf, Time, u128)>,
    pub directories: Vec<ChangedDirectory>,
    /// The inodes of removed files that have other names.
    pub unlinked: Vec<(u64, Time)>,
    /// The files that it removes, by the hash of the absolute path.
    pub removed: Vec<u128>,
    pub repositories: Repositories,
}

pub struct ChangedDirectory {
    pub path: PathBuf,
    /// Absent if the commit makes it.
    pub before: Option<History>,
    pub gets_attributes: bool,
    pub loses_entries: bool,
    /// Whether the commit removes it, should it be empty by then.
    pub is_taken: bool,
}

impl Effects {
    /// Moves the baselines of the paths that `steps` wrote.
    pub fn note_in<'a>(&self, baselines: &mut Baselines, steps: impl Iterator<Item = &'a Step>, now: Time) {
        if !self.removed.is_empty() {
            baselines.note_removals(now);
        }
        let staged = steps.filter_map(|step| match step {
            Step::Put { slot, new, .. } => Some((slot.0, *new)),
            _ => None,
        });
        let staged = BTreeMap::from_iter(staged);
        for ((path, foreign, digest), new) in self.puts.iter().zip(staged.into_values()) {
            baselines.note_write(path, now, *foreign, new.map(|new| (new, *digest)));
        }
        for ChangedDirectory { path, before, gets_attributes, .. } in
            self.directories.iter().filter(|directory| !directory.is_taken)
        {
            let foreign =
                before.map_or(Time::MIN, |before| baselines.foreign_directory_change(path, before.changed));
            baselines.note_directory_change(path, now, foreign);
            if *gets_attributes || before.is_none() {
                baselines.note_write(path, now, Time::MIN, None);
            }
        }
    }

    /// Remembers the commit for other sessions. `until` is when it finished.
    /// Call it once the staging directory is gone, as its removal changes ctimes too.
    /// `committed_at` is absent if the commit was undone.
    pub fn record(&self, workspace: &Path, committed_at: Option<Time>, until: Time) {
        if let Some(now) = committed_at {
            self.removed.iter().for_each(|key| REMOVALS.update(*key, |_| now));
        }
        for ChangedDirectory { path, before, gets_attributes, loses_entries, .. } in &self.directories {
            let Some(mut history) = before.or(committed_at.map(History::made)) else { continue };
            if let Some(now) = committed_at {
                history.changed = now;
                history.lost_entry = if *loses_entries { now } else { history.lost_entry };
                history.changed_itself = if *gets_attributes { now } else { history.changed_itself };
            }
            history.record(&workspace.join(path), until);
        }
    }

    /// Stores `unlinked` in the ledger of `layer`, through the temporary file `draft`. Call it once the
    /// staging directory is gone, because only that unlinks the removed files.
    pub fn record_unlinks(&self, layer: &Path, draft: &Path, until: Time) -> io::Result<()> {
        if self.unlinked.is_empty() {
            return Ok(());
        }
        Ledger::update(layer, draft, |ledger| {
            for (inode, foreign) in &self.unlinked {
                ledger.baselines.note_unlink(*inode, until, *foreign);
            }
        })
    }
}
