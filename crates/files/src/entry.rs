//! The description of one file that the API returns.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use execd_sys::fs::{Meta, Time};
use rustix::fs::{FileType, OFlags};

use crate::error::{Result, with_context};
use crate::lookup::FinalSymlink;
use crate::target::FileOps;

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

fn time(Time(seconds, nanoseconds): Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(seconds.clamp(0, LAST_SECOND).cast_unsigned(), nanoseconds)
}

impl FileOps {
    pub(crate) fn describe(&self, path: &Path, meta: &Meta) -> Entry {
        Entry {
            path: path.to_string_lossy().into_owned(),
            kind: match meta.kind {
                FileType::RegularFile => Kind::File,
                FileType::Directory => Kind::Directory,
                FileType::Symlink => Kind::Symlink,
                _ => Kind::Other,
            },
            size: meta.size,
            modified: time(meta.mtime),
            changed: time(meta.ctime),
            owner: self.accounts.users.name(meta.uid),
            group: self.accounts.groups.name(meta.gid),
            mode: meta.mode,
        }
    }

    /// Describes a symlink itself, not its target.
    pub fn info(&self, path: &str) -> Result<Entry> {
        let path = self.absolute(path)?;
        with_context("examine", &path, || {
            let meta = match self.own_file(&path, OFlags::PATH)? {
                Some(node) => node.meta,
                None => self.find(&path, FinalSymlink::Keep)?.existing()?.meta.clone(),
            };
            Ok(self.describe(&path, &meta))
        })
    }
}
