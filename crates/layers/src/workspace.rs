//! Opens a workspace by its path, and tells whether it is still the directory that a session began on.
//!
//! The path had its symlinks resolved when it was checked against the allowlist. A symlink in it now
//! could lead anywhere, so none is followed.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::{Time, lookup, stat};
use nix::sys::statfs;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, mkdirat};
use rustix::io::Errno;

use crate::directory::{Directory, Need};
use crate::error::LayerError;

/// A workspace's path no longer leads to the directory that the session began on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the workspace {path:?} {cause} since the session began")]
pub struct LostWorkspace {
    pub path: PathBuf,
    cause: &'static str,
}

impl From<LostWorkspace> for LayerError {
    fn from(lost: LostWorkspace) -> Self {
        Self::Refused(lost.to_string())
    }
}

/// What tells a directory from another at the same path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectoryId {
    /// Known only while a mount holds the filesystem. It may get another number when it is mounted again.
    pub device: Option<u64>,
    pub inode: u64,
    /// Tells the directory from a later one that has been given its inode number.
    pub btime: Option<Time>,
}

impl DirectoryId {
    pub fn of(directory: impl AsFd) -> io::Result<Self> {
        let meta = stat(directory, "")?;
        Ok(Self { device: Some(meta.dev), inode: meta.inode, btime: meta.btime })
    }

    fn matches(self, directory: &OwnedFd) -> io::Result<bool> {
        let found = Self::of(directory)?;
        // An overlay, as a container's root is, gives a directory a new btime when it first writes in it.
        let is_on_overlay = || {
            statfs::fstatfs(directory)
                .is_ok_and(|status| status.filesystem_type() == statfs::OVERLAYFS_SUPER_MAGIC)
        };
        Ok(self.inode == found.inode
            && (self.device.is_none() || self.device == found.device)
            && (self.btime == found.btime || is_on_overlay()))
    }

    /// The outer error means that it cannot be told.
    fn find(self, path: &Path) -> io::Result<Result<OwnedFd, LostWorkspace>> {
        let cause = match open_path(CWD, path) {
            Ok(directory) if self.matches(&directory)? => return Ok(Ok(directory)),
            Ok(_) | Err(Errno::NOTDIR) => "has been replaced",
            Err(Errno::LOOP) => "has been replaced through a symlink",
            Err(Errno::NOENT | Errno::STALE) => "has been removed or renamed",
            Err(errno) => return Err(errno.into()),
        };
        Ok(Err(LostWorkspace { path: path.into(), cause }))
    }

    /// `None` unless `path` is known to lead elsewhere.
    pub fn lost_at(self, path: &Path) -> Option<LostWorkspace> {
        self.find(path).ok()?.err()
    }

    /// An `O_PATH` fd of the directory, if it is still at `path`.
    pub(super) fn check(self, path: &Path) -> Result<OwnedFd, LayerError> {
        Ok(self.find(path).context(format_args!("open {path:?}"))??)
    }

    pub(super) fn open(self, path: &Path, need: Need) -> Result<Directory, LayerError> {
        Ok(Directory::reopen(self.check(path)?, need).context(format_args!("open {path:?}"))?)
    }
}

/// An `O_PATH` fd of the directory at `path`.
pub(super) fn open_path(parent: impl AsFd, path: &Path) -> Result<OwnedFd, Errno> {
    lookup::open(parent, path, OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS)
}

/// An `O_PATH` fd of the workspace at an absolute path. Missing directories are made.
pub fn open_or_create(path: &Path) -> Result<OwnedFd, Errno> {
    match open_path(CWD, path) {
        Err(Errno::NOENT) => lookup::may_block()?,
        opened => return opened,
    }
    path.iter().skip(1).try_fold(open_path(CWD, Path::new("/"))?, |parent, name| {
        match open_path(&parent, name.as_ref()) {
            Err(Errno::NOENT) => {}
            opened => return opened,
        }
        match mkdirat(&parent, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => open_path(&parent, name.as_ref()),
            Err(errno) => Err(errno),
        }
    })
}
