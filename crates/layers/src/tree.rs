//! Visits, measures and removes plain directory trees with the daemon's rights, at any depth.
//! For the tree that a session sees through its layers, see `walk`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::fs::{Meta, Order, TreeAccess};
use execd_sys::process::SubordinateIds;

use crate::directory::{Directory, Need};

/// An empty file takes no block, but it does take an inode.
const MIN_FILE_BYTES: u64 = 256;

pub type Found<'a> = execd_sys::fs::Found<'a, Directory>;

/// Opens each directory as a [`Directory`], and skips mount points.
struct SkipMounts(Need);

impl TreeAccess for SkipMounts {
    type Dir = Directory;
    type Names = Box<dyn Iterator<Item = io::Result<OsString>>>;
    type Error = io::Error;

    fn stat(&self, parent: &Directory, name: &OsStr, _: usize) -> io::Result<Option<Meta>> {
        Ok(parent.stat(name)?.filter(|meta| !meta.is_mount_point))
    }

    fn open(&self, parent: &Directory, name: &OsStr) -> io::Result<Option<Directory>> {
        parent.child(name, self.0)
    }

    /// They are read at once, so that the directory can be closed. A patch lists deletions in this order.
    fn names(&self, directory: &Directory) -> io::Result<Self::Names> {
        Ok(Box::new(directory.entries()?.into_iter().rev().map(|(name, _)| Ok(name))))
    }

    /// Closing a directory restores its mode, which could bar the way back to it.
    fn may_close(&self, directory: &Directory) -> bool {
        !directory.is_mode_widened()
    }
}

/// Calls `visit` twice for `name` and for all below it, except mount points.
pub fn descend<E: From<io::Error>>(
    parent: &Directory,
    name: &OsStr,
    visit: impl FnMut(Order, Found) -> Result<bool, E>,
) -> Result<(), E> {
    execd_sys::fs::walk(&SkipMounts(Need::Read), parent, name, visit)
}

fn open_parent(path: &Path, need: Need) -> io::Result<(Directory, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((Directory::open(parent, need)?, name))
}

/// The bytes that a quota counts for an entry with this much space allocated.
pub fn weight(allocated: u64) -> u64 {
    allocated.max(MIN_FILE_BYTES)
}

/// The space that the tree at `path` takes. If it changes meanwhile, this may fall short.
pub fn usage(path: &Path) -> u64 {
    let mut total = 0;
    let add = |order, Found { meta, .. }: Found| {
        if order == Order::Pre {
            let names = if meta.is_dir() { 1 } else { meta.links.max(1) };
            total += weight(meta.allocated / u64::from(names));
        }
        Ok(true)
    };
    let _ = open_parent(path, Need::Read).and_then(|(parent, name)| descend(&parent, name, add));
    total
}

/// Removes `name` and all below it, except mount points and the directories that lead to them.
pub fn remove(parent: &Directory, name: &OsStr) -> io::Result<()> {
    execd_sys::fs::remove(&SkipMounts(Need::Write), parent, name).map(|_| ())
}

/// Removes the tree at `path`, if there is one.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let attempt = || open_parent(path, Need::Write).and_then(|(parent, name)| remove(&parent, name));
    let removed = match attempt() {
        // It may hold files of a container's users.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && SubordinateIds::find().is_ok() => {
            SubordinateIds::with_access(attempt)
        }
        outcome => outcome,
    };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.context(format_args!("remove {path:?}")),
    }
}
