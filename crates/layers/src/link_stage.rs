//! Keeps the names of one file together while a tree is copied into a new layer.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::Hash;
use std::io;

use rustix::fs::{AtFlags, Mode, linkat, mkdirat};

use crate::directory::{Directory, Need};
use crate::tree;

const LINKS: &str = "links";

/// A directory beside the copy, with one name for each file that has hard links. `K` identifies an original.
pub struct LinkStage<K> {
    directory: Directory,
    names: HashMap<K, OsString>,
}

impl<K: Copy + Eq + Hash> LinkStage<K> {
    pub fn create(layer_dir: &Directory) -> io::Result<Self> {
        mkdirat(layer_dir, LINKS, Mode::RWXU)?;
        Ok(Self { directory: layer_dir.existing_child(LINKS.as_ref(), Need::Write)?, names: HashMap::new() })
    }

    pub fn has(&self, key: K) -> bool {
        self.names.contains_key(&key)
    }

    /// Gives the file's copy the `name` in `to`. `copy` is called only for its first name.
    pub fn link(
        &mut self,
        key: K,
        to: &Directory,
        name: &OsStr,
        copy: impl FnOnce(&Directory, &OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.has(key) {
            let staged = OsString::from(self.names.len().to_string());
            copy(&self.directory, &staged)?;
            self.names.insert(key, staged);
        }
        Ok(linkat(&self.directory, &self.names[&key], to, name, AtFlags::empty())?)
    }

    /// Removes its own names, which would add to the files' link counts.
    pub fn remove(self, layer_dir: &Directory) -> io::Result<()> {
        tree::remove(layer_dir, LINKS.as_ref())
    }
}
