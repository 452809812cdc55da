//! The extended attributes by which an overlay marks the files and directories of its upper layer.
//! See "Overlay Filesystem" in the kernel's documentation.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use execd_sys::fs::{Time, may_mount};
use execd_sys::user_namespace;
use rustix::fs::{self, MemfdFlags, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::reader::xattr;

/// This project's own marker, which the overlay ignores. It is part of the state directory's format.
const BTIME_MARKER: &str = "execd-born";

/// The namespace in which an overlay keeps its own attributes, which depends on who mounted it.
/// The other one holds whatever the workload put there, and means nothing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Markers {
    Trusted,
    User,
}

impl Markers {
    /// Those of the overlays that this daemon mounts. Root in a user namespace may not use trusted ones, so a
    /// sandbox's init gets the same answer as its daemon.
    pub fn of_this_daemon() -> Self {
        if may_mount() && user_namespace::is_initial() { Self::Trusted } else { Self::User }
    }

    /// Whether the filesystem of this open file can hold them. The kernel mounts an overlay on one that
    /// cannot, and then gives EIO when a lower directory is removed or replaced.
    pub fn fit_on(self, file: impl AsFd) -> bool {
        fs::fgetxattr(file, self.key("opaque"), &mut [0_u8; 1]) != Err(Errno::NOTSUP)
    }

    /// Whether a tmpfs can hold this daemon's. It takes `user.*` attributes only since Linux 6.6.
    pub fn fit_in_memory() -> bool {
        // A memfd is a file in a tmpfs, and needs no right to mount.
        static FITS: LazyLock<bool> = LazyLock::new(|| {
            fs::memfd_create("markers", MemfdFlags::CLOEXEC)
                .is_ok_and(|file| Markers::of_this_daemon().fit_on(file))
        });
        *FITS
    }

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

    /// For a directory that `squash` copied from other layers, the btime of the original.
    pub fn btime(self, directory: impl AsFd) -> io::Result<Option<Time>> {
        Ok(xattr(directory, &self.key(BTIME_MARKER))?.and_then(|value| postcard::from_bytes(&value).ok()))
    }

    pub fn set_btime(self, directory: impl AsFd, btime: Time) -> io::Result<()> {
        let value = postcard::to_stdvec(&btime).map_err(io::Error::other)?;
        Ok(fs::fsetxattr(directory, self.key(BTIME_MARKER), &value, XattrFlags::empty())?)
    }

    /// The lower directory that this one was renamed from: a sibling's name, or a path from the root.
    pub fn redirect(self, directory: impl AsFd) -> io::Result<Option<OsString>> {
        let Self::Trusted = self else { return Ok(None) };
        Ok(xattr(directory, &self.key("redirect"))?.map(|value| OsStr::from_bytes(&value).into()))
    }
}
