//! Reads and sets a file's mode, owner and extended attributes.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use execd_sys::fs::{Meta, stat, xattr};
use rustix::fs::{self, Gid, Mode, Uid};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::reader;

/// Whether an attribute belongs to the file's filesystem, and must not follow the file elsewhere.
fn is_filesystem_xattr(name: &OsStr) -> bool {
    // NFSv4 lists its access control list on every file, and refuses to remove it.
    let prefixes: [&[u8]; 4] = [b"trusted.overlay.", b"user.overlay.", b"security.selinux", b"system.nfs4_"];
    prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix))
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
    /// Sorted by name.
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    /// Those of an open file or directory. `meta` gives the mode, since a `Directory` may have widened it.
    pub fn read(file: impl AsFd, meta: &Meta) -> io::Result<Self> {
        let mut xattrs = Vec::new();
        for name in xattr::names(&file)?.into_iter().filter(|name| !is_filesystem_xattr(name)) {
            xattrs.extend(reader::xattr(&file, &name)?.map(|value| (name, value)));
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
        let missing = self.xattrs.iter().filter(|xattr| now.xattrs.binary_search(xattr).is_err());
        xattr::set_all(&file, missing.map(|(name, value)| (name, value)), |name, errno| {
            if errno != Errno::NOTSUP {
                return Err(errno);
            }
            unsupported.push(name.to_owned());
            Ok(())
        })?;
        fs::fchmod(&file, Mode::from_raw_mode(self.mode))?;
        Ok(unsupported)
    }
}
