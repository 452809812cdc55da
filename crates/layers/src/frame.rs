//! One directory as a session sees it, made of its namesakes in the layers and the workspace.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use rustix::fs::FileType;

use crate::directory::Directory;
use crate::meta::{Attributes, Markers, Meta, Time};

/// A directory in one layer, or in the workspace, whose level is the last.
#[derive(Clone)]
pub struct Source {
    pub level: usize,
    pub directory: Rc<Directory>,
}

pub struct Leaf {
    pub name: OsString,
    pub meta: Meta,
    /// What holds it.
    pub source: Source,
    pub in_layer: bool,
}

impl Leaf {
    /// The same for all names of one file. The workspace's links do not count: the session sees
    /// them come apart on a write.
    pub fn link_key(&self) -> Option<(usize, u64)> {
        (self.in_layer && self.meta.links > 1).then_some((self.source.level, self.meta.inode))
    }
}

pub struct Frame {
    pub name: OsString,
    pub meta: Meta,
    /// Newest first.
    pub sources: Vec<Source>,
    /// The workspace's directory at the same path.
    pub target: Option<Rc<Directory>>,
    /// When it entered the layers or, where the filesystem does not say, its inode.
    pub identity: (u64, Option<Time>),
    /// Set if it replaces what lies beneath instead of adding to it: since when that has been out of sight.
    pub hidden_since: Option<Time>,
    /// Where its content lies beneath the top layer, if it or a parent was renamed.
    pub moved_from: Option<PathBuf>,
    /// Sorted, each with its place in `sources`.
    names: Vec<(OsString, usize)>,
    visited: usize,
    /// How many of `sources` were listed.
    listed: usize,
}

impl Frame {
    pub fn new(name: OsString, meta: Meta, sources: Vec<Source>, target: Option<Rc<Directory>>) -> Self {
        Self {
            name,
            meta,
            sources,
            target,
            identity: (0, None),
            hidden_since: None,
            moved_from: None,
            names: Vec::new(),
            visited: 0,
            listed: 0,
        }
    }

    /// Its directory in the top layer.
    pub fn top(&self) -> Option<&Directory> {
        self.sources.first().filter(|source| source.level == 0).map(|source| &*source.directory)
    }

    /// The sources that only show through.
    pub fn beneath(&self) -> &[Source] {
        &self.sources[self.listed..]
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        Attributes::read(&self.sources[0].directory, &self.meta)
    }

    /// Whether the session made it in the top layer, where nothing says so yet.
    pub fn is_new(&self, markers: Markers) -> io::Result<bool> {
        match self.top() {
            Some(top) if self.sources.len() == 1 && self.hidden_since.is_none() => Ok(!markers.is_copy(top)?),
            _ => Ok(false),
        }
    }

    /// The entry that the overlay would find under this name, which may be a whiteout, and what holds it.
    pub fn newest(&self, name: &OsStr) -> io::Result<Option<(&Directory, Meta)>> {
        for Source { directory, .. } in &self.sources {
            if let Some(meta) = directory.stat(name)? {
                return Ok(Some((directory, meta)));
            }
        }
        Ok(None)
    }

    /// What each layer has under this name here, oldest first.
    pub fn versions(&self, name: &OsStr) -> io::Result<Vec<(&Directory, Meta)>> {
        let is_in_layer =
            |source: &&Source| self.target.as_ref().is_none_or(|own| !Rc::ptr_eq(own, &source.directory));
        let mut versions = Vec::new();
        for Source { directory, .. } in self.sources.iter().rev().filter(is_in_layer) {
            versions.extend(directory.stat(name)?.map(|meta| (&**directory, meta)));
        }
        Ok(versions)
    }

    /// Whether the file of this name entered the layers as a copy. The overlay also marks what it
    /// copies from a frozen layer, so the oldest version decides.
    pub fn began_as_copy(&self, name: &OsStr, markers: Markers) -> io::Result<bool> {
        match self.versions(name)?.first() {
            Some((holder, meta)) if meta.kind.is_file() => markers.is_copy(holder.open_file(name)?.0),
            _ => Ok(false),
        }
    }

    /// What the workspace has under this name here.
    pub fn existing(&self, name: &OsStr) -> io::Result<Option<Meta>> {
        self.target.as_ref().map_or(Ok(None), |target| target.stat(name))
    }

    /// The entries of `target` that this directory hides, with nothing in their place.
    pub fn hidden_names(&self) -> io::Result<Vec<OsString>> {
        let (Some(target), Some(_)) = (&self.target, self.hidden_since) else { return Ok(Vec::new()) };
        let names = target.entries()?.into_iter().map(|(name, _)| name);
        Ok(names.filter(|name| self.names.binary_search_by_key(&name, |(name, _)| name).is_err()).collect())
    }

    /// Lists the levels above `reported` or, in a replaced directory, all of them.
    pub fn listed(mut self, reported: usize, workspace_level: usize) -> io::Result<Self> {
        let (replaces, mut entries) = (self.hidden_since.is_some(), Vec::new());
        for (place, source) in self.sources.iter().enumerate() {
            if replaces || source.level < reported {
                self.listed += 1;
                entries
                    .extend(source.directory.entries()?.into_iter().map(|(name, kind)| (name, place, kind)));
            }
        }
        // The sort is stable, so the newest entry is the one that stays.
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|later, earlier| later.0 == earlier.0);
        for (name, place, kind) in entries {
            let Source { level, directory } = &self.sources[place];
            // In a replaced directory, a deletion is just an absence.
            let may_be_absent = replaces
                && *level < workspace_level
                && matches!(kind, FileType::CharacterDevice | FileType::Unknown);
            if !(may_be_absent && directory.stat(&name)?.is_some_and(|meta| meta.is_whiteout())) {
                self.names.push((name, place));
            }
        }
        Ok(self)
    }

    /// The next name, and what holds it.
    pub fn advance(&mut self) -> Option<(OsString, Source)> {
        let (name, place) = self.names.get(self.visited)?;
        self.visited += 1;
        Some((name.clone(), self.sources[*place].clone()))
    }

    /// For a directory that the workspace lacks.
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn skip_content(&mut self) {
        self.visited = self.names.len();
    }
}
