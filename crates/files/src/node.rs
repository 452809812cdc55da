//! An open file of any kind, with its status.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, RawDir, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

/// A confined lookup through `..` asks to be repeated if anything was renamed or mounted meanwhile.
const LOOKUP_TRIES: usize = 256;
const LISTING_BUFFER_BYTES: usize = 32 << 10;

pub struct Node {
    pub fd: OwnedFd,
    pub stat: Statx,
}

/// The status of `name` in `directory`, or with an empty name, of that itself. Follows no symlink.
pub fn stat(directory: impl AsFd, name: impl Arg) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    fs::statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
}

pub fn kind_of(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

pub fn open_resolving(start: impl AsFd, path: &Path, flags: OFlags, resolve: ResolveFlags) -> Result<Node> {
    let open = || fs::openat2(&start, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
    let mut tries = std::iter::repeat_with(open).take(LOOKUP_TRIES);
    Node::new(tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).ok_or(Errno::AGAIN)??)
}

/// A name for something that is not yet complete.
pub fn temporary_name() -> OsString {
    format!(".execd-{}", uuid::Uuid::new_v4().simple()).into()
}

impl Node {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        Ok(Self { stat: stat(&fd, c"")?, fd })
    }

    pub fn open(directory: impl AsFd, path: impl Arg, flags: OFlags) -> Result<Self> {
        Self::new(fs::openat(directory, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self { fd: self.fd.try_clone()?, stat: self.stat })
    }

    pub fn kind(&self) -> FileType {
        kind_of(&self.stat)
    }

    pub fn mode(&self) -> u32 {
        u32::from(self.stat.stx_mode) & 0o7777
    }

    pub fn mount(&self) -> u64 {
        self.stat.stx_mnt_id
    }

    /// Whether the two are one file, through whichever mounts.
    pub fn is(&self, other: &Self) -> bool {
        let key = |stat: &Statx| (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino);
        key(&self.stat) == key(&other.stat)
    }

    /// The names in this directory, which may be open only as a path. They are read as they are needed.
    pub fn names(&self) -> Result<impl Iterator<Item = Result<OsString>>> {
        let listing = Dir::new(fs::openat(self, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)?;
        let names = listing.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        Ok(names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")))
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
                    FileType::Unknown => stat(self, name).is_ok_and(|stat| kind_of(&stat).is_dir()),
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
