//! Measures and removes directory trees of any depth, with a bounded number of descriptors.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, unlinkat};
use rustix::io::Errno;

use super::directory::{Directory, Need};
use super::meta::Meta;
use crate::Context;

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

/// Calls `visit` for `name` and all below it, children first, with the directory that holds each.
/// Leaves out mount points, and what `skip` picks by its path from `name` down.
fn descend(
    parent: &Directory,
    name: &OsStr,
    need: Need,
    skip: impl Fn(&Path, &Meta) -> bool,
    mut visit: impl FnMut(&Directory, &OsStr, &Meta) -> io::Result<()>,
) -> io::Result<()> {
    let mut ancestors: Vec<Ancestor> = Vec::new();
    let mut current: Option<Directory> = None;
    let mut unvisited = vec![(name.to_owned(), FileType::Unknown)];
    let mut path = PathBuf::new();
    loop {
        let here = current.as_ref().unwrap_or(parent);
        if let Some((name, _)) = unvisited.pop() {
            let Some(meta) = here.stat(&name)? else { continue };
            path.push(&name);
            if !meta.is_mount_point && !skip(&path, &meta) {
                if !meta.is_dir() {
                    visit(here, &name, &meta)?;
                } else if let Some(child) = here.child(&name, need)? {
                    let inode = here.meta()?.inode;
                    let unvisited = std::mem::replace(&mut unvisited, child.entries()?);
                    let directory = current
                        .replace(child)
                        .filter(|open| ancestors.len() < OPEN_ANCESTORS || open.has_loan());
                    ancestors.push(Ancestor { directory, inode, unvisited, child: (name, meta) });
                    continue;
                }
            }
        } else {
            let Some(ancestor) = ancestors.pop() else { return Ok(()) };
            current = match ancestor.directory {
                None if !ancestors.is_empty() => Some(reopen_parent(here, ancestor.inode, need)?),
                open => open,
            };
            unvisited = ancestor.unvisited;
            visit(current.as_ref().unwrap_or(parent), &ancestor.child.0, &ancestor.child.1)?;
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

/// The space that the tree at `path` takes. If it changes meanwhile, this may fall short.
pub fn usage(path: &Path) -> u64 {
    let mut total = 0;
    let add = |_: &Directory, _: &OsStr, meta: &Meta| {
        let names = if meta.is_dir() { 1 } else { meta.links.max(1) };
        total += (meta.allocated / u64::from(names)).max(MIN_FILE_BYTES);
        Ok(())
    };
    let _ = open_parent(path, Need::Read)
        .and_then(|(parent, name)| descend(&parent, name, Need::Read, |_, _| false, add));
    total
}

/// Removes `name` and all below it, except what `keep` picks and the directories that lead there.
pub fn remove(parent: &Directory, name: &OsStr, keep: impl Fn(&Path, &Meta) -> bool) -> io::Result<()> {
    descend(parent, name, Need::Write, keep, |directory, name, meta| {
        match unlinkat(directory, name, if meta.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() }) {
            Err(Errno::NOENT | Errno::NOTEMPTY) => Ok(()),
            outcome => Ok(outcome?),
        }
    })
}

/// Removes the tree at `path`, if there is one.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match open_parent(path, Need::Write).and_then(|(parent, name)| remove(&parent, name, |_, _| false)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.step(format_args!("remove {path:?}")),
    }
}
