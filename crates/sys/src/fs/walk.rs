//! Walks and removes a directory tree, depth first, through open directories and without recursion.
//!
//! The walk opens nothing itself. A [`TreeAccess`] does that, so each caller keeps its own rights, its
//! own limits and its own rule for mount points.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, unlinkat};
use rustix::io::Errno;

use super::meta::{Meta, stat};
use crate::IoContext;

/// Ancestors deeper than this are closed if `may_close` allows it, and opened again through `..`.
const OPEN_ANCESTORS: usize = 32;

/// How a walk reads the tree.
pub trait TreeAccess {
    type Dir: AsFd;
    type Names: Iterator<Item = io::Result<OsString>>;
    type Error: From<io::Error>;

    /// The status of an entry, or `None` to skip it. The entry that the walk begins with has depth 0.
    fn stat(&self, parent: &Self::Dir, name: &OsStr, depth: usize) -> Result<Option<Meta>, Self::Error>;

    /// Opens a directory without following a symlink, or gives `None` to stay out of it.
    fn open(&self, parent: &Self::Dir, name: &OsStr) -> Result<Option<Self::Dir>, Self::Error>;

    /// The names in a directory, in the order in which to visit them.
    fn names(&self, directory: &Self::Dir) -> Result<Self::Names, Self::Error>;

    /// Whether a directory may be closed while the walk is below it, to bound the number of open fds.
    fn may_close(&self, _directory: &Self::Dir) -> bool {
        false
    }
}

/// The entry that a walk is visiting.
pub struct Found<'a, Dir> {
    pub parent: &'a Dir,
    pub name: &'a OsStr,
    /// Begins with the name that the walk began with.
    pub path: &'a Path,
    /// As it was before the `Pre` visit.
    pub meta: &'a Meta,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// Before a directory's content. If the visitor returns false, that and the `Post` visit are skipped.
    Pre,
    /// After a directory's content. What the visitor returns is ignored.
    Post,
}

/// How to get back to the parent of a directory that the walk has entered.
enum Parent<Dir> {
    /// It is the directory that the caller gave.
    Start,
    Open(Dir),
    Closed {
        inode: u64,
    },
}

/// A directory that the walk has entered.
struct Level<A: TreeAccess> {
    parent: Parent<A::Dir>,
    name: OsString,
    meta: Meta,
    unvisited: A::Names,
}

/// Calls `visit` twice, once in each [`Order`], for `name` in `start` and for all below it.
pub fn walk<A: TreeAccess, E: From<A::Error>>(
    access: &A,
    start: &A::Dir,
    name: &OsStr,
    mut visit: impl FnMut(Order, Found<A::Dir>) -> Result<bool, E>,
) -> Result<(), E> {
    let mut levels: Vec<Level<A>> = Vec::new();
    let mut current: Option<A::Dir> = None;
    let mut first = Some(name.to_owned());
    let mut path = PathBuf::new();
    loop {
        let here = current.as_ref().unwrap_or(start);
        let next = match levels.last_mut() {
            Some(level) => level.unvisited.next().transpose().map_err(A::Error::from)?,
            None => first.take(),
        };
        if let Some(name) = next {
            let Some(meta) = access.stat(here, &name, levels.len())? else { continue };
            path.push(&name);
            let found = || Found { parent: here, name: &name, path: &path, meta: &meta };
            if visit(Order::Pre, found())? {
                if meta.is_dir()
                    && let Some(child) = access.open(here, &name)?
                {
                    let unvisited = access.names(&child)?;
                    let parent = match current.replace(child) {
                        None => Parent::Start,
                        Some(open) if levels.len() < OPEN_ANCESTORS || !access.may_close(&open) => {
                            Parent::Open(open)
                        }
                        Some(open) => Parent::Closed { inode: inode_of(&open).map_err(A::Error::from)? },
                    };
                    levels.push(Level { parent, name, meta, unvisited });
                    continue;
                }
                visit(Order::Post, found())?;
            }
        } else {
            let Some(Level { parent, name, meta, .. }) = levels.pop() else { return Ok(()) };
            current = match parent {
                Parent::Start => None,
                Parent::Open(open) => Some(open),
                Parent::Closed { inode } => Some(reopen_parent(access, here, inode)?),
            };
            let parent = current.as_ref().unwrap_or(start);
            visit(Order::Post, Found { parent, name: &name, path: &path, meta: &meta })?;
        }
        path.pop();
    }
}

fn inode_of(directory: impl AsFd) -> io::Result<u64> {
    Ok(stat(directory, c"")?.inode)
}

fn reopen_parent<A: TreeAccess>(access: &A, directory: &A::Dir, inode: u64) -> Result<A::Dir, A::Error> {
    match access.open(directory, "..".as_ref())? {
        Some(parent) if inode_of(&parent)? == inode => Ok(parent),
        Some(_) => Err(io::Error::other("a directory has just been moved").into()),
        None => Err(io::Error::other("the directory has just been replaced").into()),
    }
}

/// Removes `name` in `parent`, and all below it. Returns false if a directory stays because it is not
/// empty: it holds something that `access` skips, or that has just been added.
pub fn remove<A: TreeAccess>(access: &A, parent: &A::Dir, name: &OsStr) -> Result<bool, A::Error> {
    let mut is_gone = true;
    walk(access, parent, name, |order, Found { parent, name, meta, .. }| {
        let flags = if meta.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        // A directory is also tried before its content, since an empty one need not be readable.
        let is_first_try = meta.is_dir() && order == Order::Pre;
        match unlinkat(parent, name, flags) {
            Ok(()) | Err(Errno::NOENT) => {}
            // As with `rm -r`, its content is removed even if it may not be removed itself.
            Err(Errno::NOTEMPTY | Errno::ACCESS | Errno::PERM) if is_first_try => return Ok(true),
            Err(Errno::NOTEMPTY) => is_gone = false,
            Err(errno) => return Err(A::Error::from(errno.into())),
        }
        Ok(false)
    })?;
    Ok(is_gone)
}

/// The entries of a directory that is open for reading, without `.` and `..`. They are read as they
/// are needed. A kind may be `Unknown`.
pub fn dir_entries(directory: OwnedFd) -> io::Result<impl Iterator<Item = io::Result<(OsString, FileType)>>> {
    Ok(fs::Dir::new(directory)?.filter_map(|entry| match entry {
        Ok(entry) => match entry.file_name().to_bytes() {
            b"." | b".." => None,
            name => Some(Ok((OsStr::from_bytes(name).to_owned(), entry.file_type()))),
        },
        Err(errno) => Some(Err(errno.into())),
    }))
}

/// Visits `path` and all below it with this process's own rights, each directory before its content.
/// It crosses mounts, and follows a symlink only at `path` itself.
pub fn walk_path<E: From<io::Error>>(
    path: &Path,
    mut visit: impl FnMut(&Path, &Meta) -> Result<(), E>,
) -> Result<(), E> {
    let root = NamedFd::open(CWD, path.as_os_str(), OFlags::empty(), path.into())?;
    let meta = stat(&root, c"").context(format_args!("read {path:?}"))?;
    visit(path, &meta)?;
    if meta.is_dir() {
        for name in OwnRights.names(&root)? {
            walk(&OwnRights, &root, &name?, |order, found| match order {
                Order::Pre => visit(&path.join(found.path), found.meta).map(|()| true),
                Order::Post => Ok(true),
            })?;
        }
    }
    Ok(())
}

/// An `O_PATH` fd, with the path by which errors name it.
struct NamedFd {
    fd: OwnedFd,
    path: PathBuf,
}

impl NamedFd {
    fn open(parent: impl AsFd, name: &OsStr, flags: OFlags, path: PathBuf) -> io::Result<Self> {
        let opened = fs::openat(parent, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Ok(Self { fd: opened.context(format_args!("read {path:?}"))?, path })
    }
}

impl AsFd for NamedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

struct OwnRights;

impl TreeAccess for OwnRights {
    type Dir = NamedFd;
    type Names = std::vec::IntoIter<io::Result<OsString>>;
    type Error = io::Error;

    fn stat(&self, parent: &NamedFd, name: &OsStr, _: usize) -> io::Result<Option<Meta>> {
        stat(parent, name).map(Some).context(format_args!("read {:?}", parent.path.join(name)))
    }

    fn open(&self, parent: &NamedFd, name: &OsStr) -> io::Result<Option<NamedFd>> {
        NamedFd::open(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW, parent.path.join(name)).map(Some)
    }

    fn names(&self, directory: &NamedFd) -> io::Result<Self::Names> {
        let readable = fs::openat(directory, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let entries = dir_entries(readable.context(format_args!("read {:?}", directory.path))?)?;
        Ok(entries.map(|entry| Ok(entry?.0)).collect::<Vec<_>>().into_iter())
    }
}
