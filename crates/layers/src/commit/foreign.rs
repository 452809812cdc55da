//! Dates the last change that someone other than the session made to an entry of the workspace.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statfs;

use super::effects::last_removal;
use super::history::History;
use super::plan::Planner;
use crate::directory::Directory;
use crate::meta::{Meta, Time};
use crate::walk::Walk;

/// A directory that may have come to its path during the session, with files whose times are older.
pub struct Move {
    path: PathBuf,
    born: Option<Time>,
    at: Time,
}

impl Planner<'_> {
    pub fn baseline(&self, path: &Path) -> Time {
        self.previous.baselines.of(path, self.options.began)
    }

    pub fn history(&self, path: &Path, meta: &Meta, parent: Option<&History>) -> History {
        History::read(&self.origin.workspace.join(path), meta, parent, self.previous)
    }

    /// For anything but a directory.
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
            return Ok(Time::ALWAYS);
        }
        let changed = baselines.before_own_unlink(meta).unwrap_or_else(|| self.previous.last_change(meta));
        Ok(changed.max(baselines.after_own_put(path)))
    }

    /// The commit removes or replaces this file. Returns its `foreign_change`, or when it was moved here.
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
        self.leave_moves_beside(path);
        // What a directory holds is no older than it, unless that came in a directory of its own.
        let baseline = Some(self.baseline(path));
        let moves = self.moves.iter().filter(|it| it.born <= baseline);
        Ok(moves.map(|it| it.at).fold(changed, Time::max))
    }

    /// When another session's commit last removed the file at `path`.
    pub fn foreign_removal(&self, path: &Path) -> Time {
        let removal = last_removal(&self.origin.workspace.join(path));
        removal.filter(|at| !self.previous.baselines.is_own_removal(*at)).unwrap_or(Time::ALWAYS)
    }

    /// The plan goes into this directory.
    pub fn note_move(&mut self, path: &Path, meta: &Meta, history: &History) {
        if history.moved > self.options.began {
            self.leave_moves_beside(path);
            self.moves.push(Move { path: path.into(), born: meta.born, at: history.moved });
        }
    }

    /// Leaves only the moves above `path`. Each lies below the one before it.
    fn leave_moves_beside(&mut self, path: &Path) {
        // Comparing bytes is much quicker than comparing the names of a deep path.
        let bytes = path.as_os_str().as_encoded_bytes();
        let is_above = |it: &Move| {
            bytes
                .strip_prefix(it.path.as_os_str().as_encoded_bytes())
                .is_some_and(|rest| rest.starts_with(b"/"))
        };
        while self.moves.pop_if(|it| !is_above(it)).is_some() {}
    }

    /// Whether the workspace has another directory here than the one that the session began to write in.
    pub fn is_swapped(&self, walk: &Walk, meta: &Meta, history: &History) -> io::Result<bool> {
        let (frame, path) = (walk.frame(), walk.path());
        let (Some(target), None, false) = (&frame.target, frame.hidden_since, walk.is_at_root()) else {
            return Ok(false);
        };
        let copied_at = frame.identity.1.unwrap_or(Time::ALWAYS);
        let known_at = copied_at.max(self.baseline(path)).max(self.previous.baselines.last_commit_in(path));
        if history.moved.max(meta.born.unwrap_or(Time::ALWAYS)) <= known_at {
            return Ok(false);
        }
        // An overlay, as a container's root is, gives a directory a new btime when it first writes in it.
        let is_on_overlay = statfs::fstatfs(&**target)?.filesystem_type() == statfs::OVERLAYFS_SUPER_MAGIC;
        if is_on_overlay && meta.born > Some(self.baseline(path)) {
            return Ok(false);
        }
        // If it is no copy, both sides made a directory of this name.
        let oldest = frame.sources.iter().nth_back(1);
        oldest.map_or(Ok(false), |oldest| self.origin.markers.is_copy(&*oldest.directory))
    }
}
