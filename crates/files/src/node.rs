//! An open file of any kind, with its status.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use execd_sys::fs::{Meta, stat};
use rustix::fs::{self, FileType, Mode, OFlags, RawDir, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

/// A confined lookup through `..` fails with `EAGAIN` if anything was renamed or mounted meanwhile.
const LOOKUP_TRIES: usize = 256;
const LISTING_BUFFER_BYTES: usize = 32 << 10;

pub struct Node {
    pub fd: OwnedFd,
    pub meta: Meta,
}

pub fn open_resolving(start: impl AsFd, path: &Path, flags: OFlags, resolve: ResolveFlags) -> Result<Node> {
    let open = || fs::openat2(&start, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
    let mut tries = std::iter::repeat_with(open).take(LOOKUP_TRIES);
    Node::new(tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).ok_or(Errno::AGAIN)??)
}

/// A random name for a file or tree that is still being written.
pub fn temporary_name() -> OsString {
    format!(".execd-{}", uuid::Uuid::new_v4().simple()).into()
}

impl Node {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        Ok(Self { meta: stat(&fd, c"")?, fd })
    }

    pub fn open(directory: impl AsFd, path: impl Arg, flags: OFlags) -> Result<Self> {
        Self::new(fs::openat(directory, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self { fd: self.fd.try_clone()?, meta: self.meta.clone() })
    }

    pub fn kind(&self) -> FileType {
        self.meta.kind
    }

    pub fn mount_id(&self) -> u64 {
        self.meta.mount_id
    }

    /// Gives `take` each name in this directory, and whether that is a directory too.
    pub fn for_each_entry(
        &self,
        mut take: impl FnMut(&OsStr, bool) -> crate::error::Result<()>,
    ) -> crate::error::Result<()> {
        let mut buffer = Vec::with_capacity(LISTING_BUFFER_BYTES);
        let mut listing = RawDir::new(self, buffer.spare_capacity_mut());
        while let Some(entry) = listing.next() {
            let entry = match entry {
                // The directory has just been removed.
                Err(Errno::NOENT) => break,
                entry => entry?,
            };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                let is_directory = match entry.file_type() {
                    FileType::Unknown => stat(self, name).is_ok_and(|meta| meta.is_dir()),
                    kind => kind.is_dir(),
                };
                take(name, is_directory)?;
            }
        }
        Ok(())
    }
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
