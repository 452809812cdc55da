//! Dates the last change that someone other than the session made to an entry of the workspace.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statfs;

use super::history::History;
use super::plan::Planner;
use crate::layer::directory::Directory;
use crate::layer::meta::{Meta, Time};
use crate::layer::walk::Walk;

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
        // What a directory holds is no older than it, unless that came in a directory of its own.
        let baseline = Some(self.baseline(path));
        let moves = self.moves.iter().filter(|it| it.born <= baseline && path.starts_with(&it.path));
        Ok(moves.map(|it| it.at).fold(changed, Time::max))
    }

    /// The plan goes into this directory.
    pub fn note_move(&mut self, path: &Path, meta: &Meta, history: &History) {
        if history.moved > self.options.began {
            self.moves.retain(|it| path.starts_with(&it.path));
            self.moves.push(Move { path: path.into(), born: meta.born, at: history.moved });
        }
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
