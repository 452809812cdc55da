//! Tells whether a file has been edited or replaced, without reading it.

use execd_sys::fs::{Meta, Time};
use serde::{Deserialize, Serialize};

/// Inode, mtime, size, mode and owner. It leaves out the ctime, which a commit's own renames change.
/// Ledgers and journals store it, so it is part of the state directory's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(u64, Time, u64, [u32; 3]);

impl From<&Meta> for Fingerprint {
    fn from(meta: &Meta) -> Self {
        Self(meta.inode, meta.mtime, meta.size, [meta.mode, meta.uid, meta.gid])
    }
}
