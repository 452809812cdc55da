//! Dates the last *foreign* change to an entry of the workspace: one by anyone but this session.
//! `conflict` compares that time with the path's baseline.
//!
//! It is the entry's ctime, with these corrections:
//! - A ctime that the session's own commit set, or the undoing of one, does not count.
//! - A git index that still stages the same content has not changed.
//! - A file in a directory that was moved into place has changed at the time of the move.
//! - A missing file has no ctime, so its removal is dated only if a commit did it.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fs::{Meta, Time};
use nix::sys::statfs;

use super::effects::last_removal;
use super::history::History;
use super::plan::Planner;
use crate::directory::Directory;
use crate::walk::Walk;

/// A directory that may have come to its path during the session, with files whose times are older.
pub struct Move {
    path: PathBuf,
    btime: Option<Time>,
    at: Time,
}

impl Planner<'_> {
    pub fn baseline(&self, path: &Path) -> Time {
        self.previous.baselines.of(path, self.options.began)
    }

    pub fn history(&self, path: &Path, meta: &Meta, parent: Option<&History>) -> History {
        History::read(&self.origin.workspace.join(path), meta, parent, self.previous)
    }

    /// When someone else last changed this entry, which is not a directory.
    pub fn foreign_change(
        &self,
        parent: &Directory,
        name: &OsStr,
        path: &Path,
        meta: &Meta,
    ) -> io::Result<Time> {
        let baselines = &self.previous.baselines;
        if let Some(before) = baselines.before_own_put(parent, name, path, meta)? {
            return Ok(before);
        }
        if self.is_base_index(Some(parent), path, meta) {
            return Ok(Time::MIN);
        }
        let changed = baselines.before_own_unlink(meta).unwrap_or_else(|| self.previous.last_change(meta));
        Ok(changed.max(baselines.after_own_put(path)))
    }

    /// Call it for a file that the commit removes or replaces. Returns its `foreign_change` or, if that is
    /// later, when a directory above it was moved into place.
    pub fn note_displaced(
        &mut self,
        parent: &Directory,
        name: &OsStr,
        path: &Path,
        meta: &Meta,
    ) -> io::Result<Time> {
        let changed = self.foreign_change(parent, name, path, meta)?;
        if meta.links > 1 {
            self.effects.unlinked.push((meta.inode, changed));
        }
        self.keep_moves_above(path);
        // A directory created after the baseline is skipped: what was put in it has a later ctime of its own.
        let baseline = Some(self.baseline(path));
        let moves = self.moves.iter().filter(|moved| moved.btime <= baseline);
        Ok(moves.map(|moved| moved.at).fold(changed, Time::max))
    }

    /// When another session's commit last removed the file at `path`.
    pub fn foreign_removal(&self, path: &Path) -> Time {
        let removal = last_removal(&self.origin.workspace.join(path));
        removal.filter(|at| !self.previous.baselines.is_own_removal(*at)).unwrap_or(Time::MIN)
    }

    /// Call it for each directory that the plan enters, to remember one that was moved during the session.
    pub fn note_move(&mut self, path: &Path, meta: &Meta, history: &History) {
        if history.moved > self.options.began {
            self.keep_moves_above(path);
            self.moves.push(Move { path: path.into(), btime: meta.btime, at: history.moved });
        }
    }

    /// Keeps only the moves of the ancestors of `path`. `moves` is a stack, outermost first.
    fn keep_moves_above(&mut self, path: &Path) {
        // Comparing bytes is much quicker than comparing the names of a deep path.
        let bytes = path.as_os_str().as_encoded_bytes();
        let is_above = |moved: &Move| {
            bytes
                .strip_prefix(moved.path.as_os_str().as_encoded_bytes())
                .is_some_and(|rest| rest.starts_with(b"/"))
        };
        while self.moves.pop_if(|moved| !is_above(moved)).is_some() {}
    }

    /// Whether the workspace has another directory here than the one that the session began to write in.
    pub fn is_swapped(&self, walk: &Walk, meta: &Meta, history: &History) -> io::Result<bool> {
        let frame = walk.frame();
        let path = walk.path();
        let (Some(workspace_dir), None, false) =
            (&frame.workspace_dir, frame.hidden_since, walk.is_at_root())
        else {
            return Ok(false);
        };
        let copied_at = frame.identity.1.unwrap_or(Time::MIN);
        let known_at = copied_at.max(self.baseline(path)).max(self.previous.baselines.last_commit_in(path));
        if history.moved.max(meta.btime.unwrap_or(Time::MIN)) <= known_at {
            return Ok(false);
        }
        // An overlay, as a container's root is, gives a directory a new btime when it first writes in it.
        let is_on_overlay =
            statfs::fstatfs(&**workspace_dir)?.filesystem_type() == statfs::OVERLAYFS_SUPER_MAGIC;
        if is_on_overlay && meta.btime > Some(self.baseline(path)) {
            return Ok(false);
        }
        // If the session's directory is not a copy-up, both sides made a directory of this name.
        let oldest = frame.dirs.iter().nth_back(1);
        oldest.map_or(Ok(false), |oldest| self.origin.markers.is_copy(&*oldest.directory))
    }
}
