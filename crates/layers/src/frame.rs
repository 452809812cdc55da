//! One directory as a session sees it: the directories at that path in the layers and the workspace, merged.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use execd_sys::fs::{Meta, Time};
use rustix::fs::FileType;

use crate::attributes::Attributes;
use crate::directory::Directory;
use crate::lookup::LevelDir;
use crate::markers::Markers;
use crate::merged::MergedDir;

/// An entry that is not a directory.
pub struct Leaf {
    pub name: OsString,
    pub meta: Meta,
    /// The directory that holds it.
    pub parent: LevelDir,
    pub in_layer: bool,
}

impl Leaf {
    /// A key that all hard links to one file share. The workspace's links have none, since a copy-up
    /// breaks them.
    pub fn link_key(&self) -> Option<(usize, u64)> {
        (self.in_layer && self.meta.links > 1).then_some((self.parent.level, self.meta.inode))
    }
}

pub struct Frame {
    pub name: OsString,
    pub meta: Meta,
    /// The directories that merge into this one, newest first.
    pub dirs: Vec<LevelDir>,
    /// The directory at the same path in the state that the walk compares with.
    pub base: MergedDir,
    /// The only directory in `base`, if that state is the workspace alone, as it is for a commit.
    pub workspace_dir: Option<Rc<Directory>>,
    /// Tells it from a later directory at the same path: `(0, btime)` of its oldest copy in the layers,
    /// or `(inode, None)` on a filesystem without btimes.
    pub identity: (u64, Option<Time>),
    /// Set if it replaces what lies beneath instead of adding to it: since when it has hidden that.
    pub hidden_since: Option<Time>,
    /// Where its content lies beneath the upper layer, if it or a parent was renamed.
    pub moved_from: Option<PathBuf>,
    /// Sorted, each with its index in `dirs`.
    names: Vec<(OsString, usize)>,
    visited: usize,
    /// How many of `dirs` were listed.
    listed: usize,
    /// The levels of `base` above this one may have names that the session's directory lacks.
    base_differs_above: usize,
}

impl Frame {
    pub fn new(
        name: OsString,
        meta: Meta,
        dirs: Vec<LevelDir>,
        base: MergedDir,
        workspace_dir: Option<Rc<Directory>>,
    ) -> Self {
        Self {
            name,
            meta,
            dirs,
            base,
            workspace_dir,
            identity: (0, None),
            hidden_since: None,
            moved_from: None,
            names: Vec::new(),
            visited: 0,
            listed: 0,
            base_differs_above: 0,
        }
    }

    /// Its directory in the upper layer.
    pub fn upper(&self) -> Option<&Directory> {
        self.dirs.first().filter(|dir| dir.level == 0).map(|dir| &*dir.directory)
    }

    /// The directories whose entries the walk does not report.
    pub fn beneath(&self) -> &[LevelDir] {
        &self.dirs[self.listed..]
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        Attributes::read(&self.dirs[0].directory, &self.meta)
    }

    /// Whether the session created it in the upper layer, and it is not yet marked opaque.
    pub fn is_new(&self, markers: Markers) -> io::Result<bool> {
        match self.upper() {
            Some(upper) if self.dirs.len() == 1 && self.hidden_since.is_none() => {
                Ok(!markers.is_copy(upper)?)
            }
            _ => Ok(false),
        }
    }

    /// The entry that the overlay would find under this name, which may be a whiteout, and what holds it.
    pub fn newest(&self, name: &OsStr) -> io::Result<Option<(&Directory, Meta)>> {
        for LevelDir { directory, .. } in &self.dirs {
            if let Some(meta) = directory.stat(name)? {
                return Ok(Some((directory, meta)));
            }
        }
        Ok(None)
    }

    /// What each layer has under this name here, oldest first.
    pub fn versions(&self, name: &OsStr) -> io::Result<Vec<(&Directory, Meta)>> {
        let is_in_layer =
            |dir: &&LevelDir| self.workspace_dir.as_ref().is_none_or(|own| !Rc::ptr_eq(own, &dir.directory));
        let mut versions = Vec::new();
        for LevelDir { directory, .. } in self.dirs.iter().rev().filter(is_in_layer) {
            versions.extend(directory.stat(name)?.map(|meta| (&**directory, meta)));
        }
        Ok(versions)
    }

    /// Whether the file of this name entered the layers as a copy. The overlay also marks what it
    /// copies from a lower layer, so the oldest version decides.
    pub fn began_as_copy(&self, name: &OsStr, markers: Markers) -> io::Result<bool> {
        match self.versions(name)?.first() {
            Some((holder, meta)) if meta.kind.is_file() => markers.is_copy(holder.open_file(name)?.0),
            _ => Ok(false),
        }
    }

    /// What `base` has under this name.
    pub fn existing(&self, name: &OsStr) -> io::Result<Option<Meta>> {
        Ok(self.base.entry(name)?.map(|(_, meta)| meta))
    }

    /// The entries of `base` that this directory hides, with nothing in their place.
    pub fn hidden_names(&self) -> io::Result<Vec<OsString>> {
        let mut hidden = Vec::new();
        for name in self.base.names_above(self.base_differs_above)? {
            if !self.lists(&name) && self.base.shows(&name)? {
                hidden.push(name);
            }
        }
        Ok(hidden)
    }

    fn lists(&self, name: &OsString) -> bool {
        self.names.binary_search_by_key(&name, |(name, _)| name).is_ok()
    }

    /// Lists the levels above `reported` or, in a replaced directory, all of them.
    pub fn list(&mut self, reported: usize, workspace_level: usize) -> io::Result<()> {
        let replaces = self.hidden_since.is_some();
        let mut entries = Vec::new();
        for (index, dir) in self.dirs.iter().enumerate() {
            if replaces || dir.level < reported {
                self.listed += 1;
                entries.extend(dir.directory.entries()?.into_iter().map(|(name, kind)| (name, index, kind)));
            }
        }
        // The sort is stable, so the newest entry is the one that stays.
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|later, earlier| later.0 == earlier.0);
        for (name, index, kind) in entries {
            let LevelDir { level, directory } = &self.dirs[index];
            // In a replaced directory, a deletion is just an absence.
            let may_be_absent = replaces
                && *level < workspace_level
                && matches!(kind, FileType::CharacterDevice | FileType::Unknown);
            if !(may_be_absent && directory.stat(&name)?.is_some_and(|meta| meta.is_whiteout())) {
                self.names.push((name, index));
            }
        }
        self.base_differs_above = if replaces { usize::MAX } else { reported };
        Ok(())
    }

    /// Adds the entries of the levels from `reported` on that the session sees, but that layers of `base`
    /// cover. Only a checkpoint has layers that the session lacks.
    pub fn list_uncovered(&mut self, reported: usize) -> io::Result<()> {
        if self.hidden_since.is_some() {
            return Ok(());
        }
        let mut names = self.base.names_above(reported)?;
        if self.base.dirs.last().is_none_or(|dir| dir.level < reported) {
            for dir in self.beneath() {
                names.extend(dir.directory.entries()?.into_iter().map(|(name, _)| name));
            }
            names.sort();
            names.dedup();
        }
        let mut uncovered = Vec::new();
        for name in names.into_iter().filter(|name| !self.lists(name)) {
            for (index, dir) in self.dirs.iter().enumerate().skip(self.listed) {
                if dir.directory.stat(&name)?.is_some() {
                    uncovered.push((name, index));
                    break;
                }
            }
        }
        self.names.extend(uncovered);
        self.names.sort();
        Ok(())
    }

    /// The next name, and what holds it.
    pub fn advance(&mut self) -> Option<(OsString, LevelDir)> {
        let (name, index) = self.names.get(self.visited)?;
        self.visited += 1;
        Some((name.clone(), self.dirs[*index].clone()))
    }

    /// Whether it lists no name. For a directory that the workspace lacks, that means it is empty.
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// Drops the listed names that `is_wanted` refuses. Call it before `advance`, and after `hidden_names`.
    pub fn retain(&mut self, mut is_wanted: impl FnMut(&OsStr) -> bool) {
        self.names.retain(|(name, _)| is_wanted(name));
    }

    pub fn skip_content(&mut self) {
        self.visited = self.names.len();
    }
}
