//! One directory as a stack of layers shows it, with or without a host directory under them.

use std::ffi::{OsStr, OsString};
use std::io;

use execd_sys::fs::Meta;

use crate::lookup::{LevelDir, Lookup};

/// It holds nothing if the stack has no directory at its path.
#[derive(Clone)]
pub struct MergedDir {
    lookup: Lookup,
    /// Newest first.
    pub dirs: Vec<LevelDir>,
}

impl MergedDir {
    pub fn new(lookup: Lookup, dirs: Vec<LevelDir>) -> Self {
        Self { lookup, dirs }
    }

    pub fn exists(&self) -> bool {
        !self.dirs.is_empty()
    }

    /// What it shows under this name, and the directory that holds that.
    pub fn entry(&self, name: &OsStr) -> io::Result<Option<(&LevelDir, Meta)>> {
        for dir in &self.dirs {
            if let Some(meta) = dir.directory.stat(name)? {
                let is_deleted = dir.level < self.lookup.workspace_level && meta.is_whiteout();
                return Ok((!is_deleted).then_some((dir, meta)));
            }
        }
        Ok(None)
    }

    /// It follows no redirect, so it is right only for a stack without the upper layer.
    pub fn child(&self, name: &OsStr) -> io::Result<Self> {
        Ok(Self::new(self.lookup, self.lookup.child(&self.dirs, name)?.dirs))
    }

    /// The names in the levels above `level`, sorted. Some may be whiteouts, for which `entry` finds nothing.
    pub fn names_above(&self, level: usize) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for dir in self.dirs.iter().filter(|dir| dir.level < level) {
            names.extend(dir.directory.entries()?.into_iter().map(|(name, _)| name));
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// The same for all levels.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        self.names_above(usize::MAX)
    }

    /// Whether `entry` finds something under one of its own names.
    pub fn shows(&self, name: &OsStr) -> io::Result<bool> {
        let is_plain = self.dirs.iter().all(|dir| dir.level == self.lookup.workspace_level);
        Ok(is_plain || self.entry(name)?.is_some())
    }
}
