//! Deletes files and trees. A symlink goes itself, and a mount is never entered.

use std::ffi::OsStr;

use rustix::fs::{AtFlags, OFlags, unlinkat};
use rustix::io::Errno;

use crate::error::{Error, Result, attempt};
use crate::lookup::{Link, ResolvedPath};
use crate::node::Node;
use crate::site::FileOps;
use crate::walk::deeper;

/// Some filesystems skip names in a directory that shrinks while it is read. A writer could add names for ever.
const MAX_PASSES: usize = 32;

fn unlink(directory: &Node, name: &OsStr, flags: AtFlags) -> Result<()> {
    match unlinkat(directory, name, flags) {
        Err(Errno::NOENT) => Ok(()),
        outcome => Ok(outcome?),
    }
}

impl FileOps {
    /// Deletes anything but a directory, if it is there.
    pub fn remove_file(&self, path: &str) -> Result<()> {
        self.remove(path, |place| unlink(&place.directory, &place.name, AtFlags::empty()))
    }

    /// Deletes anything, with all below it, if it is there.
    pub fn remove_tree(&self, path: &str) -> Result<()> {
        self.remove(path, |place| self.erase(&place.directory, &place.name, 0))
    }

    fn remove(&self, path: &str, remove: impl FnOnce(&ResolvedPath) -> Result<()>) -> Result<()> {
        let path = self.absolute(path)?;
        attempt("delete", &path, || {
            let place = match self.find(&path, Link::Keep) {
                Err(Error::NotFound(_)) => return Ok(()),
                found => found?,
            };
            self.ensure_writable(&place)?;
            place.ensure_movable()?;
            if place.node.is_some() { remove(&place) } else { Ok(()) }
        })
    }

    /// Opens `name` as a path, unless something is mounted on it.
    pub(crate) fn own_child(&self, directory: &Node, name: &OsStr) -> Result<Option<Node>> {
        match self.child(directory, name, OFlags::PATH)? {
            Some(node) if node.mount() != directory.mount() => {
                Err(Error::other(format!("{name:?}, inside it, is a mount point")))
            }
            node => Ok(node),
        }
    }

    pub(crate) fn erase(&self, directory: &Node, name: &OsStr, depth: usize) -> Result<()> {
        let Some(node) = self.own_child(directory, name)? else { return Ok(()) };
        if !node.kind().is_dir() {
            return unlink(directory, name, AtFlags::empty());
        }
        for _ in 0..MAX_PASSES {
            // First, since an empty directory need not be readable.
            if unlink(directory, name, AtFlags::REMOVEDIR).is_ok() {
                return Ok(());
            }
            let mut is_empty = true;
            for inner in node.names()? {
                is_empty = false;
                self.erase(&node, &inner?, deeper(depth)?)?;
            }
            if is_empty {
                break;
            }
        }
        unlink(directory, name, AtFlags::REMOVEDIR)
    }
}
