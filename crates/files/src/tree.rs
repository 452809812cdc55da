//! How a request walks a tree that it removes or copies: with the thread's own identity, one name at a
//! time, to a limited depth, and never into a mount.

use std::ffi::{OsStr, OsString};
use std::io;

use execd_sys::fs::{Meta, TreeAccess, dir_entries, stat};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::node::Node;
use crate::target::FileOps;

/// As deep as a path can reach. Each level holds fds.
const MAX_DEPTH: usize = 2048;

pub fn check_depth(depth: usize) -> Result<()> {
    if depth <= MAX_DEPTH { Ok(()) } else { Err(Error::other(format!("it is over {MAX_DEPTH} levels deep"))) }
}

fn check_same_mount(parent: &Node, name: &OsStr, meta: &Meta) -> Result<()> {
    if meta.mount_id != parent.meta.mount_id {
        return Err(Error::other(format!("{name:?}, inside it, is a mount point")));
    }
    Ok(())
}

/// Fails at a mount point.
pub struct SameMount<'a>(pub &'a FileOps);

impl TreeAccess for SameMount<'_> {
    type Dir = Node;
    type Names = Box<dyn Iterator<Item = io::Result<OsString>>>;
    type Error = Error;

    fn stat(&self, parent: &Node, name: &OsStr, depth: usize) -> Result<Option<Meta>> {
        check_depth(depth)?;
        let found = stat(parent, name);
        self.0.ensure_alive()?;
        let meta = match found {
            Err(Errno::NOENT) => return Ok(None),
            found => found?,
        };
        check_same_mount(parent, name, &meta).map(|()| Some(meta))
    }

    /// Opens an entry of any kind, with `O_PATH`.
    fn open(&self, parent: &Node, name: &OsStr) -> Result<Option<Node>> {
        let Some(node) = self.0.child(parent, name, OFlags::PATH)? else { return Ok(None) };
        check_same_mount(parent, name, &node.meta).map(|()| Some(node))
    }

    fn names(&self, directory: &Node) -> Result<Self::Names> {
        let readable = openat(directory, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Box::new(dir_entries(readable)?.map(|entry| Ok(entry?.0))))
    }
}
