//! Visits, measures and removes directory trees of any depth, with a bounded number of descriptors.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use rustix::fs::{AtFlags, FileType, unlinkat};
use rustix::io::Errno;

use crate::directory::{Directory, Need};
use crate::meta::Meta;

/// Deeper ancestors are closed, and found again through `..`.
const OPEN_ANCESTORS: usize = 32;
/// An empty file takes no block, but it does take an inode.
const MIN_FILE_BYTES: u64 = 256;

struct Ancestor {
    directory: Option<Directory>,
    inode: u64,
    unvisited: Vec<(OsString, FileType)>,
    child: (OsString, Meta),
}

/// A file or directory that `descend` has come to.
pub struct Found<'a> {
    pub parent: &'a Directory,
    pub name: &'a OsStr,
    /// Begins with the name that the descent began with.
    pub path: &'a Path,
    pub meta: &'a Meta,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// If the visitor answers false to this, the entry is passed over.
    Pre,
    /// After a directory's content.
    Post,
}

/// Calls `visit` twice for `name` and for all below it, except mount points.
pub fn descend<E: From<io::Error>>(
    parent: &Directory,
    name: &OsStr,
    need: Need,
    mut visit: impl FnMut(Order, Found) -> Result<bool, E>,
) -> Result<(), E> {
    let mut ancestors: Vec<Ancestor> = Vec::new();
    let mut current: Option<Directory> = None;
    let mut unvisited = vec![(name.to_owned(), FileType::Unknown)];
    let mut path = PathBuf::new();
    loop {
        let here = current.as_ref().unwrap_or(parent);
        if let Some((name, _)) = unvisited.pop() {
            let Some(meta) = here.stat(&name)? else { continue };
            path.push(&name);
            let found = || Found { parent: here, name: &name, path: &path, meta: &meta };
            if !meta.is_mount_point && visit(Order::Pre, found())? {
                if let Some(child) = meta.is_dir().then(|| here.child(&name, need)).transpose()?.flatten() {
                    let inode = here.meta()?.inode;
                    let unvisited = std::mem::replace(&mut unvisited, child.entries()?);
                    let directory = current
                        .replace(child)
                        .filter(|open| ancestors.len() < OPEN_ANCESTORS || open.has_loan());
                    ancestors.push(Ancestor { directory, inode, unvisited, child: (name, meta) });
                    continue;
                }
                visit(Order::Post, found())?;
            }
        } else {
            let Some(ancestor) = ancestors.pop() else { return Ok(()) };
            current = match ancestor.directory {
                None if !ancestors.is_empty() => Some(reopen_parent(here, ancestor.inode, need)?),
                open => open,
            };
            unvisited = ancestor.unvisited;
            let (parent, (name, meta)) = (current.as_ref().unwrap_or(parent), &ancestor.child);
            visit(Order::Post, Found { parent, name, path: &path, meta })?;
        }
        path.pop();
    }
}

fn reopen_parent(directory: &Directory, inode: u64, need: Need) -> io::Result<Directory> {
    let parent = directory.existing_child("..".as_ref(), need)?;
    if parent.meta()?.inode == inode {
        Ok(parent)
    } else {
        Err(io::Error::other("a directory has just been moved"))
    }
}

fn open_parent(path: &Path, need: Need) -> io::Result<(Directory, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((Directory::open(parent, need)?, name))
}

/// What an entry that takes this much space counts for.
pub fn weight(allocated: u64) -> u64 {
    allocated.max(MIN_FILE_BYTES)
}

/// The space that the tree at `path` takes. If it changes meanwhile, this may fall short.
pub fn usage(path: &Path) -> u64 {
    let mut total = 0;
    let add = |moment, Found { meta, .. }: Found| {
        if moment == Order::Pre {
            let names = if meta.is_dir() { 1 } else { meta.links.max(1) };
            total += weight(meta.allocated / u64::from(names));
        }
        Ok(true)
    };
    let _ = open_parent(path, Need::Read).and_then(|(parent, name)| descend(&parent, name, Need::Read, add));
    total
}

/// Removes `name` and all below it, except mount points and the directories that lead to them.
pub fn remove(parent: &Directory, name: &OsStr) -> io::Result<()> {
    descend(parent, name, Need::Write, |moment, Found { parent, name, meta, .. }| {
        let flags = if meta.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match (moment == Order::Post).then(|| unlinkat(parent, name, flags)) {
            None | Some(Ok(()) | Err(Errno::NOENT | Errno::NOTEMPTY)) => Ok(true),
            Some(Err(errno)) => Err(errno.into()),
        }
    })
}

/// Removes the tree at `path`, if there is one.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match open_parent(path, Need::Write).and_then(|(parent, name)| remove(&parent, name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.context(format_args!("remove {path:?}")),
    }
}
