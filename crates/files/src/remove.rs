//! Deletes files and trees. A symlink is never followed, and a mount is never entered.

use std::ffi::OsStr;

use rustix::fs::{AtFlags, unlinkat};
use rustix::io::Errno;

use crate::error::{Error, Result, with_context};
use crate::lookup::{FinalSymlink, ResolvedPath};
use crate::node::Node;
use crate::target::FileOps;
use crate::tree::SameMount;

/// Some filesystems skip names in a directory that shrinks while it is read, so one pass may not be
/// enough. There is a limit because a writer could add names for ever.
const MAX_PASSES: usize = 32;

impl FileOps {
    /// Deletes anything but a directory, if it is there.
    pub fn remove_file(&self, path: &str) -> Result<()> {
        self.remove(path, |resolved| match unlinkat(&resolved.directory, &resolved.name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            outcome => Ok(outcome?),
        })
    }

    /// Deletes anything, with all below it, if it is there.
    pub fn remove_tree(&self, path: &str) -> Result<()> {
        self.remove(path, |resolved| self.remove_entry(&resolved.directory, &resolved.name))
    }

    fn remove(&self, path: &str, remove: impl FnOnce(&ResolvedPath) -> Result<()>) -> Result<()> {
        let path = self.absolute(path)?;
        with_context("delete", &path, || {
            let resolved = match self.find(&path, FinalSymlink::Keep) {
                Err(Error::NotFound(_)) => return Ok(()),
                found => found?,
            };
            self.ensure_writable(&resolved)?;
            resolved.ensure_movable()?;
            if resolved.node.is_some() { remove(&resolved) } else { Ok(()) }
        })
    }

    pub(crate) fn remove_entry(&self, directory: &Node, name: &OsStr) -> Result<()> {
        for _ in 0..MAX_PASSES {
            if execd_sys::fs::remove(&SameMount(self), directory, name)? {
                return Ok(());
            }
        }
        Err(Errno::NOTEMPTY.into())
    }
}
