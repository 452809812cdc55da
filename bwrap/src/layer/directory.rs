//! An open directory, and access to what it holds without following symlinks.
//!
//! A daemon that is not root owns the files of its layers, but is bound by their modes. Where a
//! mode shuts the owner out, the missing permission is lent for as long as it is needed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::meta::{self, Attributes, Meta};
use crate::descriptor_path;

static OWN_UID: LazyLock<u32> = LazyLock::new(|| rustix::process::geteuid().as_raw());

/// The owner's permission bits that some work takes.
#[derive(Clone, Copy)]
pub enum Need {
    Read = 0o500,
    Write = 0o700,
}

pub struct Directory {
    fd: OwnedFd,
    /// The mode to go back to, while a permission is on loan.
    true_mode: Option<u32>,
}

fn open(parent: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    fs::openat2(parent, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Opens `path` for reading. Also returns its true mode, if `bits` had to be added to it.
fn open_lending(
    parent: impl AsFd,
    path: &Path,
    flags: OFlags,
    bits: u32,
) -> io::Result<(OwnedFd, Option<u32>)> {
    if *OWN_UID == 0 {
        return Ok((open(parent, path, flags)?, None));
    }
    reopen_lending(open(parent, path, OFlags::PATH | flags & OFlags::DIRECTORY)?, flags, bits)
}

fn reopen_lending(pinned: OwnedFd, flags: OFlags, bits: u32) -> io::Result<(OwnedFd, Option<u32>)> {
    let (meta, path) = (meta::stat(&pinned, "")?, descriptor_path(&pinned));
    let lend = meta.uid == *OWN_UID && meta.mode & bits != bits;
    if lend {
        fs::chmod(&path, Mode::from_raw_mode(meta.mode | bits))?;
    }
    Ok((fs::open(&path, flags | OFlags::CLOEXEC, Mode::empty())?, lend.then_some(meta.mode)))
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
    /// The one method that follows symlinks: `path` is the daemon's own, or is checked afterwards.
    pub fn open(path: &Path, need: Need) -> io::Result<Self> {
        let open = |flags| fs::open(path, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let (fd, true_mode) = match *OWN_UID {
            0 => (open(OFlags::RDONLY)?, None),
            _ => reopen_lending(open(OFlags::PATH)?, OFlags::DIRECTORY, need as u32)?,
        };
        Ok(Self { fd, true_mode })
    }

    /// The directory at `path` below this one, if there is one.
    pub fn child(&self, path: impl AsRef<Path>, need: Need) -> io::Result<Option<Self>> {
        let opened = if_present(open_lending(self, path.as_ref(), OFlags::DIRECTORY, need as u32))?;
        Ok(opened.map(|(fd, true_mode)| Self { fd, true_mode }))
    }

    pub fn existing_child(&self, name: &OsStr, need: Need) -> io::Result<Self> {
        self.child(name, need)?.ok_or_else(|| io::Error::other("the directory has just been replaced"))
    }

    pub fn has_loan(&self) -> bool {
        self.true_mode.is_some()
    }

    pub fn meta(&self) -> io::Result<Meta> {
        let meta = meta::stat(self, "")?;
        Ok(Meta { mode: self.true_mode.unwrap_or(meta.mode), ..meta })
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        Attributes::read(self, &self.meta()?)
    }

    pub fn stat(&self, name: &OsStr) -> io::Result<Option<Meta>> {
        if_present(meta::stat(self, name))
    }

    /// Its entries in no order. A kind may be `Unknown`.
    pub fn entries(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let mut entries = Vec::new();
        for entry in fs::Dir::read_from(self)? {
            let entry = entry?;
            if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
                entries.push((OsStr::from_bytes(entry.file_name().to_bytes()).into(), entry.file_type()));
            }
        }
        Ok(entries)
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        // Two of them are `.` and `..`.
        Ok(fs::Dir::read_from(self)?.nth(2).transpose()?.is_none())
    }

    /// Opens a regular file. Never blocks, even if a FIFO has just taken its place.
    pub fn open_file(&self, name: &OsStr) -> io::Result<(File, Meta, Attributes)> {
        let (fd, true_mode) = open_lending(self, Path::new(name), OFlags::NONBLOCK | OFlags::NOCTTY, 0o400)?;
        let meta = meta::stat(&fd, "")?;
        let meta = Meta { mode: true_mode.unwrap_or(meta.mode), ..meta };
        let attributes = Attributes::read(&fd, &meta);
        if let Some(mode) = true_mode {
            fs::fchmod(&fd, Mode::from_raw_mode(mode))?;
        }
        if meta.kind != FileType::RegularFile {
            return Err(io::Error::other("the file has just been replaced"));
        }
        Ok((fd.into(), meta, attributes?))
    }

    pub fn read_link(&self, name: &OsStr) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(self, name, Vec::new())?.into_bytes())
    }

    /// As [`Attributes::apply`]. This ends any loan, so do it last.
    pub fn set_attributes(&mut self, attributes: &Attributes) -> io::Result<Vec<OsString>> {
        let unsupported = attributes.apply(&*self)?;
        self.true_mode = None;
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
        if let Some(mode) = self.true_mode {
            let _ = fs::fchmod(&self.fd, Mode::from_raw_mode(mode));
        }
    }
}
