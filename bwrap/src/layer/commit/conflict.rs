//! Finds the paths at which a commit would undo someone else's change. File times decide.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::layer::copy::same_content;
use crate::layer::frame::{Frame, Leaf};
use crate::layer::ledger::{Ledger, Stamp};
use crate::layer::meta::{Attributes, Markers, Meta, Time};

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

    fn has_changed(&self, path: &Path, meta: &Meta) -> bool {
        let since = self.previous.fresh_at(path, self.began);
        match self.previous.leaf(path) {
            // What it holds is looked at entry by entry.
            _ if meta.is_dir() => !self.previous.has_content(path) && meta.born > Some(since),
            Some(ours) => self.previous.last_change(meta) > ours.put_at,
            None => self.previous.last_change(meta) > since,
        }
    }

    /// The commit would remove this entry of the workspace.
    pub fn check_removal(&mut self, path: &Path, meta: &Meta) {
        self.removed.insert((meta.modified, meta.size));
        if self.has_changed(path, meta) {
            self.found.insert(path.into());
        }
    }

    /// The session removed this name, perhaps by renaming a file of a frozen layer.
    pub fn note_deletion(&mut self, frame: &Frame, name: &OsStr) -> io::Result<()> {
        let files = frame.versions(name)?.into_iter().filter(|(_, meta)| meta.kind.is_file());
        self.removed.extend(files.map(|(_, meta)| (meta.modified, meta.size)));
        Ok(())
    }

    /// The commit would put `leaf` at `path`, where the workspace has `existing`.
    pub fn check_put(
        &mut self,
        frame: &Frame,
        path: &Path,
        leaf: &Leaf,
        existing: Option<&Meta>,
    ) -> io::Result<()> {
        let (new, target) = (&leaf.meta, frame.target.as_deref());
        match existing.zip(target) {
            Some((old, target)) => {
                let is_same =
                    || Ok::<_, io::Error>(old.has_access_of(new) && same_content(leaf, target, old)?);
                if !old.is_dir() && self.has_changed(path, old) && !is_same()? {
                    self.found.insert(path.into());
                }
            }
            None if self.previous.leaf(path).is_some() => drop(self.found.insert(path.into())),
            // It is missing because the session's own commit removed it.
            None if self.previous.get(path) == Some(&Stamp::Deleted(true)) => {}
            None if frame.hidden_since.is_none() && new.kind == FileType::RegularFile => {
                let parent_changed =
                    target.map_or(Ok(Time::NEVER), |target| target.meta().map(|meta| meta.changed))?;
                if parent_changed > self.previous.fresh_at(path, self.began)
                    && frame.began_as_copy(&leaf.name, self.markers)?
                {
                    self.orphans.push((path.into(), (new.modified, new.size)));
                }
            }
            None => {}
        }
        Ok(())
    }

    /// The commit would change the attributes of a directory that has `current`.
    pub fn check_attributes(&mut self, path: &Path, current: &Attributes) {
        if self.previous.directory(path).is_some_and(|ours| ours.attributes != *current) {
            self.found.insert(path.into());
        }
    }

    pub fn finish(mut self) -> BTreeSet<PathBuf> {
        let deleted = self.orphans.into_iter().filter(|(_, likeness)| !self.removed.contains(likeness));
        self.found.extend(deleted.map(|(path, _)| path));
        self.found
    }
}
