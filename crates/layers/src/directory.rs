//! An open directory, and access to what it holds without following symlinks.
//!
//! A daemon that is not root owns the files of its layers, but is bound by their modes. It reads
//! past a mode through the `reader`, which changes nothing. To write in a directory whose mode shuts
//! the owner out, it adds the missing permission for as long as that is needed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use execd_sys::fd::fd_path;
use execd_sys::fs::{Meta, dir_entries, stat};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::attributes::Attributes;
use crate::reader::{self, OWN_UID};

const OWNER_BITS: u32 = 0o700;

/// What a directory is opened for.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Read,
    Write,
}

impl Need {
    fn may_chmod(self) -> bool {
        self == Self::Write && *OWN_UID != 0
    }
}

pub struct Directory {
    fd: OwnedFd,
    /// The mode to restore on drop, if the owner's permissions were added to it.
    original_mode: Option<u32>,
}

/// Turns "there is no such thing, of that kind" into `None`.
fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl Directory {
    /// The one method that follows symlinks, so `path` must be the daemon's own.
    pub fn open(path: &Path, need: Need) -> io::Result<Self> {
        Self::reopen(fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?, need)
    }

    /// Opens the directory behind an `O_PATH` fd.
    pub fn reopen(path_fd: OwnedFd, need: Need) -> io::Result<Self> {
        let mut original_mode = None;
        if need.may_chmod() {
            let meta = stat(&path_fd, "")?;
            if meta.uid == *OWN_UID && meta.mode & OWNER_BITS != OWNER_BITS {
                fs::chmod(fd_path(&path_fd), Mode::from_raw_mode(meta.mode | OWNER_BITS))?;
                original_mode = Some(meta.mode);
            }
        }
        Ok(Self { fd: reader::open(&path_fd, Path::new("."), OFlags::DIRECTORY)?, original_mode })
    }

    /// The directory at `path` below this one, if there is one.
    pub fn child(&self, path: impl AsRef<Path>, need: Need) -> io::Result<Option<Self>> {
        let open = |flags| reader::open(self, path.as_ref(), flags | OFlags::DIRECTORY);
        if_present(if need.may_chmod() {
            open(OFlags::PATH).and_then(|path_fd| Self::reopen(path_fd, need))
        } else {
            open(OFlags::RDONLY).map(|fd| Self { fd, original_mode: None })
        })
    }

    pub fn existing_child(&self, name: &OsStr, need: Need) -> io::Result<Self> {
        self.child(name, need)?.ok_or_else(|| io::Error::other("the directory has just been replaced"))
    }

    pub fn is_mode_widened(&self) -> bool {
        self.original_mode.is_some()
    }

    pub fn meta(&self) -> io::Result<Meta> {
        let meta = stat(self, "")?;
        Ok(Meta { mode: self.original_mode.unwrap_or(meta.mode), ..meta })
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        Attributes::read(self, &self.meta()?)
    }

    pub fn stat(&self, name: &OsStr) -> io::Result<Option<Meta>> {
        if_present(self.at(name, |start, name| Ok(stat(start, name)?)))
    }

    /// Its entries in no order. A kind may be `Unknown`.
    pub fn entries(&self) -> io::Result<Vec<(OsString, FileType)>> {
        self.list()?.collect()
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(self.list()?.next().transpose()?.is_none())
    }

    /// Opens a regular file. Never blocks, even if a FIFO has just taken its place.
    pub fn open_file(&self, name: &OsStr) -> io::Result<(File, Meta, Attributes)> {
        let fd = reader::open(self, Path::new(name), OFlags::NONBLOCK | OFlags::NOCTTY)?;
        let meta = stat(&fd, "")?;
        if meta.kind != FileType::RegularFile {
            return Err(io::Error::other("the file has just been replaced"));
        }
        let attributes = Attributes::read(&fd, &meta)?;
        Ok((fd.into(), meta, attributes))
    }

    pub fn read_link(&self, name: &OsStr) -> io::Result<Vec<u8>> {
        self.at(name, |start, name| Ok(fs::readlinkat(start, name, Vec::new())?.into_bytes()))
    }

    /// Makes a call on an entry: by its name or, if this directory may not be searched, by an fd.
    fn at<T>(&self, name: &OsStr, call: impl Fn(BorrowedFd, &OsStr) -> io::Result<T>) -> io::Result<T> {
        match call(self.as_fd(), name) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::ACCESS) => {
                call(reader::open(self, name.as_ref(), OFlags::PATH | OFlags::NOFOLLOW)?.as_fd(), "".as_ref())
            }
            outcome => outcome,
        }
    }

    /// Reads its entries from the start, whoever else is reading them.
    fn list(&self) -> io::Result<impl Iterator<Item = io::Result<(OsString, FileType)>>> {
        dir_entries(reader::open(self, Path::new("."), OFlags::DIRECTORY)?)
    }

    /// As [`Attributes::apply`]. This also takes away any added permission, so do it last.
    pub fn set_attributes(&mut self, attributes: &Attributes) -> io::Result<Vec<OsString>> {
        let unsupported = attributes.apply(&*self)?;
        self.original_mode = None;
        Ok(unsupported)
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if let Some(mode) = self.original_mode {
            let _ = fs::fchmod(&self.fd, Mode::from_raw_mode(mode));
        }
    }
}
