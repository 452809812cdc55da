//! What the kernel records about a file: its status and its extended attributes.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::fs::{
    self, AtFlags, FileType, Gid, MemfdFlags, Mode, StatxAttributes, StatxFlags, Timespec, Timestamps, Uid,
    XattrFlags,
};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::reader::xattr;

/// The kernel's limit on an attribute's value, and on the list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64, pub u32);

impl Time {
    pub const ALWAYS: Self = Self(i64::MIN, 0);
    pub const NEVER: Self = Self(i64::MAX, 0);

    /// A time that every later change to any file exceeds. From Linux 6.13 no earlier change does;
    /// before that, those in the same tick of the clock may.
    pub fn mark() -> Self {
        // A file that was looked at since it last changed gets a precise time, and the kernel then
        // stamps no other file with an earlier one.
        let touch = |file: &OwnedFd| {
            let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
            fs::futimens(file, &Timestamps { last_access: now, last_modification: now }).ok()?;
            stat(file, "").ok().map(|meta| meta.changed)
        };
        let scrap = fs::memfd_create("clock", MemfdFlags::CLOEXEC).ok();
        let stamped = scrap.and_then(|file| touch(&file).and_then(|_| touch(&file)));
        match stamped.unwrap_or_else(Self::last_tick) {
            Self(seconds, 0) => Self(seconds - 1, 999_999_999),
            Self(seconds, nanoseconds) => Self(seconds, nanoseconds - 1),
        }
    }

    /// As `mark`, but no earlier change exceeds it on any kernel. This may wait for one tick.
    pub fn clean_mark() -> Self {
        let (first, began) = (Self::mark(), Instant::now());
        loop {
            let mark = Self::mark();
            // The clock can be set back.
            if mark > first || began.elapsed() > Duration::from_millis(50) {
                return mark;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// One nanosecond later.
    pub fn next(self) -> Self {
        match self {
            Self(seconds, 999_999_999..) => Self(seconds.saturating_add(1), 0),
            Self(seconds, nanoseconds) => Self(seconds, nanoseconds + 1),
        }
    }

    fn last_tick() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self(now.tv_sec, now.tv_nsec.try_into().unwrap_or(0))
    }
}

/// When a file was last read, and last written.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Times(Time, Time);

impl Times {
    pub fn has_same_write(self, other: Self) -> bool {
        self.1 == other.1
    }
}

impl From<Times> for Timestamps {
    fn from(Times(accessed, modified): Times) -> Self {
        let timespec = |Time(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds.into() };
        Self { last_access: timespec(accessed), last_modification: timespec(modified) }
    }
}

#[derive(Clone, Debug)]
pub struct Meta {
    pub kind: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub allocated: u64,
    pub inode: u64,
    pub links: u32,
    /// For a device node, its major and minor number.
    pub device: (u32, u32),
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub born: Option<Time>,
    pub is_mount_point: bool,
}

impl Meta {
    pub fn is_dir(&self) -> bool {
        self.kind.is_dir()
    }

    /// Whether it is a directory whose last change was to its entries. That sets both of its times;
    /// a rename or a chmod sets only one.
    pub fn only_gained_or_lost_entries(&self) -> bool {
        self.is_dir() && self.changed == self.modified
    }

    /// Whether its filesystem seems to keep only whole seconds.
    pub fn has_coarse_times(&self) -> bool {
        self.changed.1 == 0
    }

    /// The latest moment that its ctime can stand for.
    pub fn latest_ctime(&self) -> Time {
        if self.has_coarse_times() { Time(self.changed.0, 999_999_999) } else { self.changed }
    }

    pub fn has_access_of(&self, other: &Self) -> bool {
        (self.mode, self.uid, self.gid) == (other.mode, other.uid, other.gid)
    }

    /// How an overlay records a deletion.
    pub fn is_whiteout(&self) -> bool {
        self.kind == FileType::CharacterDevice && self.device == (0, 0)
    }

    pub fn times(&self) -> Times {
        Times(self.accessed, self.modified)
    }
}

/// The status of `name` in `directory`, or of `directory` itself if the name is empty.
pub fn stat(directory: impl AsFd, name: impl AsRef<Path>) -> io::Result<Meta> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    let status = fs::statx(directory, name.as_ref(), flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let time = |stamp: fs::StatxTimestamp| Time(stamp.tv_sec, stamp.tv_nsec);
    Ok(Meta {
        kind: FileType::from_raw_mode(status.stx_mode.into()),
        mode: u32::from(status.stx_mode) & 0o7777,
        uid: status.stx_uid,
        gid: status.stx_gid,
        size: status.stx_size,
        allocated: status.stx_blocks * 512,
        inode: status.stx_ino,
        links: status.stx_nlink,
        device: (status.stx_rdev_major, status.stx_rdev_minor),
        accessed: time(status.stx_atime),
        modified: time(status.stx_mtime),
        changed: time(status.stx_ctime),
        born: (status.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(status.stx_btime)),
        is_mount_point: status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
    })
}

pub fn set_times(file: impl AsFd, times: Times) -> io::Result<()> {
    Ok(fs::futimens(file, &times.into())?)
}

/// The namespace in which an overlay keeps its own attributes, which depends on who mounted it.
/// The other one holds whatever the workload put there, and means nothing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Markers {
    Trusted,
    User,
}

impl Markers {
    fn key(self, name: &str) -> OsString {
        match self {
            Self::Trusted => format!("trusted.overlay.{name}").into(),
            Self::User => format!("user.overlay.{name}").into(),
        }
    }

    /// Whether this upper directory hides the lower one of the same name.
    pub fn is_opaque(self, directory: impl AsFd) -> io::Result<bool> {
        Ok(xattr(directory, &self.key("opaque"))?.is_some_and(|value| value == b"y"))
    }

    pub fn make_opaque(self, directory: impl AsFd) -> io::Result<()> {
        Ok(fs::fsetxattr(directory, self.key("opaque"), b"y", XattrFlags::empty())?)
    }

    /// Whether the overlay copied this file up, as opposed to the session making it.
    pub fn is_copy(self, file: impl AsFd) -> io::Result<bool> {
        Ok(xattr(file, &self.key("origin"))?.is_some())
    }

    /// An empty value is the overlay's own way to say so without naming the original.
    pub fn mark_as_copy(self, file: impl AsFd) -> io::Result<()> {
        Ok(fs::fsetxattr(file, self.key("origin"), b"", XattrFlags::empty())?)
    }

    /// For a directory that was copied from other layers, when the original was made.
    pub fn born(self, directory: impl AsFd) -> io::Result<Option<Time>> {
        Ok(xattr(directory, &self.key("execd-born"))?.and_then(|value| postcard::from_bytes(&value).ok()))
    }

    pub fn set_born(self, directory: impl AsFd, born: Time) -> io::Result<()> {
        let value = postcard::to_stdvec(&born).map_err(io::Error::other)?;
        Ok(fs::fsetxattr(directory, self.key("execd-born"), &value, XattrFlags::empty())?)
    }

    /// The lower directory that this one was renamed from: a sibling's name, or a path from the root.
    pub fn redirect(self, directory: impl AsFd) -> io::Result<Option<OsString>> {
        let Self::Trusted = self else { return Ok(None) };
        Ok(xattr(directory, &self.key("redirect"))?.map(|value| OsStr::from_bytes(&value).into()))
    }
}

/// The names of a file's attributes, less those that belong to its filesystem and not to it.
fn xattr_names(file: impl AsFd) -> io::Result<Vec<OsString>> {
    // The kernel allocates as much as it is offered, and most lists are short.
    let mut list = Vec::with_capacity(256);
    let mut listed = fs::flistxattr(&file, spare_capacity(&mut list));
    if listed == Err(Errno::RANGE) {
        list.reserve_exact(MAX_XATTR_BYTES);
        listed = fs::flistxattr(&file, spare_capacity(&mut list));
    }
    match listed {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(errno) => return Err(errno.into()),
    }
    let is_the_files_own = |name: &&[u8]| {
        let foreign: [&[u8]; 3] = [b"trusted.overlay.", b"user.overlay.", b"security.selinux"];
        !name.is_empty() && !foreign.iter().any(|prefix| name.starts_with(prefix))
    };
    let mut names: Vec<OsString> = list
        .split(|byte| *byte == 0)
        .filter(is_the_files_own)
        .map(|name| OsStr::from_bytes(name).into())
        .collect();
    names.sort();
    Ok(names)
}

pub fn is_privileged_xattr(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b"security.") || name.as_bytes().starts_with(b"trusted.")
}

/// Permissions, owner and extended attributes, which include access control lists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    /// Those of an open file or directory. `meta` gives the mode, in case permission is on loan.
    pub fn read(file: impl AsFd, meta: &Meta) -> io::Result<Self> {
        let mut xattrs = Vec::new();
        for name in xattr_names(&file)? {
            xattrs.extend(xattr(&file, &name)?.map(|value| (name, value)));
        }
        Ok(Self { mode: meta.mode, uid: meta.uid, gid: meta.gid, xattrs })
    }

    /// Gives an open file these attributes, touching only what differs. Privileged extended
    /// attributes that it already has stay. Returns the names that its filesystem cannot hold.
    pub fn apply(&self, file: impl AsFd) -> io::Result<Vec<OsString>> {
        let now = Self::read(&file, &stat(&file, "")?)?;
        let mut unsupported = Vec::new();
        if now == *self {
            return Ok(unsupported);
        }
        // In this order: a change of owner clears setuid bits, and a mode can forbid the rest.
        if (now.uid, now.gid) != (self.uid, self.gid) {
            fs::fchown(&file, Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))?;
        }
        for (name, _) in &now.xattrs {
            if !is_privileged_xattr(name)
                && self.xattrs.binary_search_by_key(&name, |(name, _)| name).is_err()
            {
                fs::fremovexattr(&file, name)?;
            }
        }
        // An access control list is a mode too, so it goes after the others.
        for (name, value) in self.xattrs.iter().rev().filter(|xattr| now.xattrs.binary_search(xattr).is_err())
        {
            match fs::fsetxattr(&file, name, value, XattrFlags::empty()) {
                Err(Errno::NOTSUP) => unsupported.push(name.clone()),
                outcome => outcome?,
            }
        }
        fs::fchmod(&file, Mode::from_raw_mode(self.mode))?;
        Ok(unsupported)
    }
}
