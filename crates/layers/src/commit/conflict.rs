//! Finds the paths at which a commit would undo someone else's change. File times decide.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::directories::Entered;
use crate::copy::same_content;
use crate::frame::{Frame, Leaf};
use crate::ledger::{Ledger, Stamp};
use crate::meta::{Attributes, Markers, Meta, Time};
use crate::walk::Walk;

pub struct Conflicts<'a> {
    previous: &'a Ledger,
    /// When the session began.
    began: Time,
    markers: Markers,
    found: BTreeSet<PathBuf>,
    /// Files that came from the workspace, which lacks them now, each with its time and size.
    orphans: Vec<(PathBuf, (Time, u64))>,
    /// The time and size of each file that the session removed. An orphan that matches one was renamed.
    removed: HashSet<(Time, u64)>,
}

impl<'a> Conflicts<'a> {
    pub fn new(previous: &'a Ledger, began: Time, markers: Markers) -> Self {
        Self {
            previous,
            began,
            markers,
            found: BTreeSet::new(),
            orphans: Vec::new(),
            removed: HashSet::new(),
        }
    }

    fn is_after_baseline(&self, path: &Path, changed: Time) -> bool {
        changed > self.previous.baselines.of(path, self.began)
    }

    pub fn add(&mut self, path: &Path) {
        self.found.insert(path.into());
    }

    /// The commit would remove this entry of the workspace, which someone else last `changed` then.
    pub fn check_removal(&mut self, path: &Path, meta: &Meta, changed: Time) {
        self.removed.insert((meta.modified, meta.size));
        if self.is_after_baseline(path, changed) {
            self.add(path);
        }
    }

    /// The session removed this name, perhaps by renaming a file of a frozen layer.
    pub fn note_deletion(&mut self, frame: &Frame, name: &OsStr) -> io::Result<()> {
        let files = frame.versions(name)?.into_iter().filter(|(_, meta)| meta.kind.is_file());
        self.removed.extend(files.map(|(_, meta)| (meta.modified, meta.size)));
        Ok(())
    }

    /// The commit would put `leaf` in place of `old`, which someone else last `changed` then.
    pub fn check_replacement(
        &mut self,
        frame: &Frame,
        path: &Path,
        leaf: &Leaf,
        old: &Meta,
        changed: Time,
    ) -> io::Result<()> {
        if let Some(target) = &frame.target
            && self.is_after_baseline(path, changed)
            && !(old.has_access_of(&leaf.meta) && same_content(leaf, target, old)?)
        {
            self.add(path);
        }
        Ok(())
    }

    /// The commit would put `leaf` at `path`, where the workspace has nothing, or someone else `removed` a file.
    pub fn check_addition(
        &mut self,
        walk: &Walk,
        path: &Path,
        leaf: &Leaf,
        parent: &Entered,
        removed: Time,
    ) -> io::Result<()> {
        let (frame, new) = (walk.frame(), &leaf.meta);
        // The overlay does not mark its copy of a file that was removed while the session held it.
        let was_removed = frame.hidden_since.is_none() && self.is_after_baseline(path, removed);
        if was_removed || parent.is_swapped || self.previous.leaf(path).is_some() {
            self.add(path);
            return Ok(());
        }
        let is_own_removal = self.previous.get(path) == Some(&Stamp::Deleted(true));
        let parent_changed = parent.history.map_or(Time::NEVER, |history| {
            self.previous.baselines.foreign_directory_change(walk.path(), history.changed).max(parent.moved)
        });
        if !is_own_removal
            && frame.hidden_since.is_none()
            && new.kind == FileType::RegularFile
            && self.is_after_baseline(path, parent_changed)
            && frame.began_as_copy(&leaf.name, self.markers)?
        {
            self.orphans.push((path.into(), (new.modified, new.size)));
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

    pub fn finish(mut self) -> BTreeSet<PathBuf> {
        let deleted = self.orphans.into_iter().filter(|(_, fingerprint)| !self.removed.contains(fingerprint));
        self.found.extend(deleted.map(|(path, _)| path));
        self.found
    }
}
