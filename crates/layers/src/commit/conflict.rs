//! Detects conflicts: the paths at which a `fail-on-conflict` commit would undo someone else's change.
//!
//! An overlay keeps no copy of the workspace as the session first saw it, so timestamps decide. A path
//! conflicts if its last *foreign* change, which is one by anyone but this session, is later than its
//! *baseline*. `is_after_baseline` makes that comparison, and the planner calls a `check_*` method for
//! each thing that it would remove, replace, add or give new attributes.
//!
//! | Module | Gives |
//! |---|---|
//! | `crate::baseline` | The baseline of a path |
//! | `foreign` | The time of the last foreign change to a file |
//! | `history` | The same for a directory: when it was moved, or given attributes |
//! | `effects` | What this commit leaves behind, so that those stay right for the next |
//!
//! Two more checks lie elsewhere. `git` treats a repository's refs and objects as one thing, and `apply`
//! refuses a file that has changed between the plan and its step.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fs::{Meta, Time};
use rustix::fs::FileType;

use super::directories::OpenDirectory;
use crate::attributes::Attributes;
use crate::copy::same_content;
use crate::frame::{Frame, Leaf};
use crate::ledger::{Ledger, Stamp};
use crate::markers::Markers;
use crate::walk::Walk;

pub struct Conflicts<'a> {
    previous: &'a Ledger,
    /// When the session began.
    began: Time,
    markers: Markers,
    found: BTreeSet<PathBuf>,
    /// Files that were copied up from the workspace, which lacks them now, each with its mtime and size.
    /// Each is a conflict, unless the session itself renamed it to that path.
    missing_originals: Vec<(PathBuf, (Time, u64))>,
    /// The mtime and size of each file that the session removed, by which such a rename is recognised.
    removed: HashSet<(Time, u64)>,
}

impl<'a> Conflicts<'a> {
    pub fn new(previous: &'a Ledger, began: Time, markers: Markers) -> Self {
        Self {
            previous,
            began,
            markers,
            found: BTreeSet::new(),
            missing_originals: Vec::new(),
            removed: HashSet::new(),
        }
    }

    /// The test for a conflict: whether a foreign change at `changed` came after the baseline of `path`.
    fn is_after_baseline(&self, path: &Path, changed: Time) -> bool {
        changed > self.previous.baselines.of(path, self.began)
    }

    pub fn add(&mut self, path: &Path) {
        self.found.insert(path.into());
    }

    /// The commit would remove this entry of the workspace. `changed` is its last foreign change.
    pub fn check_removal(&mut self, path: &Path, meta: &Meta, changed: Time) {
        self.removed.insert((meta.mtime, meta.size));
        if self.is_after_baseline(path, changed) {
            self.add(path);
        }
    }

    /// The session removed this name, perhaps by renaming a file of a lower layer.
    pub fn note_deletion(&mut self, frame: &Frame, name: &OsStr) -> io::Result<()> {
        let files = frame.versions(name)?.into_iter().filter(|(_, meta)| meta.kind.is_file());
        self.removed.extend(files.map(|(_, meta)| (meta.mtime, meta.size)));
        Ok(())
    }

    /// The commit would put `leaf` in place of `old`, whose last foreign change was at `changed`.
    /// It is no conflict if both sides made the same change.
    pub fn check_replacement(
        &mut self,
        frame: &Frame,
        path: &Path,
        leaf: &Leaf,
        old: &Meta,
        changed: Time,
    ) -> io::Result<()> {
        if let Some(workspace_dir) = &frame.workspace_dir
            && self.is_after_baseline(path, changed)
            && !(old.has_mode_and_owner_of(&leaf.meta) && same_content(leaf, workspace_dir, old)?)
        {
            self.add(path);
        }
        Ok(())
    }

    /// The commit would put `leaf` at `path`, where the workspace has nothing. `removed` is when another
    /// session's commit last removed a file there.
    pub fn check_addition(
        &mut self,
        walk: &Walk,
        path: &Path,
        leaf: &Leaf,
        parent: &OpenDirectory,
        removed: Time,
    ) -> io::Result<()> {
        let frame = walk.frame();
        let new = &leaf.meta;
        // The overlay does not mark its copy of a file that was removed while the session held it.
        let was_removed = frame.hidden_since.is_none() && self.is_after_baseline(path, removed);
        if was_removed || parent.is_swapped || self.previous.leaf(path).is_some() {
            self.add(path);
            return Ok(());
        }
        let is_own_removal = self.previous.get(path) == Some(&Stamp::Deleted(true));
        let parent_changed = parent.history.map_or(Time::MAX, |history| {
            self.previous.baselines.foreign_directory_change(walk.path(), history.changed).max(parent.moved)
        });
        if !is_own_removal
            && frame.hidden_since.is_none()
            && new.kind == FileType::RegularFile
            && self.is_after_baseline(path, parent_changed)
            && frame.began_as_copy(&leaf.name, self.markers)?
        {
            self.missing_originals.push((path.into(), (new.mtime, new.size)));
        }
        Ok(())
    }

    /// The commit would change the attributes of a directory that has had `current` since `changed`.
    pub fn check_attributes(&mut self, path: &Path, current: &Attributes, changed: Time) {
        let has_changed = match self.previous.directory(path) {
            Some(ours) => ours.attributes != *current,
            None => self.is_after_baseline(path, changed),
        };
        if has_changed {
            self.add(path);
        }
    }

    /// All the paths that conflict.
    pub fn finish(mut self) -> BTreeSet<PathBuf> {
        let deleted = self.missing_originals.into_iter().filter(|(_, key)| !self.removed.contains(key));
        self.found.extend(deleted.map(|(path, _)| path));
        self.found
    }
}
