//! What the API tells of one file.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use rustix::fs::{FileType, OFlags, Statx, StatxTimestamp};

use crate::error::{Result, attempt};
use crate::lookup::Link;
use crate::node::kind_of;
use crate::site::FileOps;

/// The end of the year 9999. Dates on the wire cannot be later, or before 1970.
const LAST_SECOND: i64 = 253_402_300_799;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Debug)]
pub struct Entry {
    /// Absolute. Bytes that are not UTF-8 show as U+FFFD.
    pub path: String,
    pub kind: Kind,
    pub size: u64,
    pub modified: SystemTime,
    /// When the file or its attributes last changed.
    pub changed: SystemTime,
    pub owner: Rc<str>,
    pub group: Rc<str>,
    pub mode: u32,
}

fn time(stamp: StatxTimestamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(stamp.tv_sec.clamp(0, LAST_SECOND).cast_unsigned(), stamp.tv_nsec)
}

impl FileOps {
    pub(crate) fn describe(&self, path: &Path, stat: &Statx) -> Entry {
        Entry {
            path: path.to_string_lossy().into_owned(),
            kind: match kind_of(stat) {
                FileType::RegularFile => Kind::File,
                FileType::Directory => Kind::Directory,
                FileType::Symlink => Kind::Symlink,
                _ => Kind::Other,
            },
            size: stat.stx_size,
            modified: time(stat.stx_mtime),
            changed: time(stat.stx_ctime),
            owner: self.accounts.users.name(stat.stx_uid),
            group: self.accounts.groups.name(stat.stx_gid),
            mode: u32::from(stat.stx_mode) & 0o7777,
        }
    }

    /// Describes a symlink itself, not its target.
    pub fn info(&self, path: &str) -> Result<Entry> {
        let path = self.absolute(path)?;
        attempt("examine", &path, || {
            let stat = match self.own_file(&path, OFlags::PATH)? {
                Some(node) => node.stat,
                None => self.find(&path, Link::Keep)?.existing()?.stat,
            };
            Ok(self.describe(&path, &stat))
        })
    }
}
