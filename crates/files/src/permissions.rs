//! Owners and modes: setting them, and making directories that have them.

use std::os::fd::AsFd;

use execd_sys::fd::fd_path;
use rustix::fs::{self, AtFlags, Gid, Mode, Uid, XattrFlags};
use rustix::io::Errno;

use crate::confinement::TempLocation;
use crate::error::{Error, Result, attempt};
use crate::lookup::Link;
use crate::node::{Node, stat};
use crate::site::FileOps;

/// The kernel's limit on one extended attribute, and on the list of their names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// What a request asks for. What is absent stays as it is.
#[derive(Debug, Default)]
pub struct Permissions {
    pub owner: Option<String>,
    pub group: Option<String>,
    pub mode: Option<u32>,
}

/// [`Permissions`] with the names looked up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Change {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl Change {
    /// All that `node` has.
    pub fn like(node: &Node) -> Self {
        Self { uid: Some(node.stat.stx_uid), gid: Some(node.stat.stx_gid), mode: Some(node.mode()) }
    }

    pub fn or(self, weaker: Self) -> Self {
        Self { uid: self.uid.or(weaker.uid), gid: self.gid.or(weaker.gid), mode: self.mode.or(weaker.mode) }
    }

    /// Touches only what differs, since any change copies a file into an overlay's layer.
    pub fn apply(self, file: impl AsFd) -> rustix::io::Result<()> {
        let now = stat(&file, c"")?;
        let uid = self.uid.filter(|uid| *uid != now.stx_uid).map(Uid::from_raw);
        let gid = self.gid.filter(|gid| *gid != now.stx_gid).map(Gid::from_raw);
        let changes_hands = uid.is_some() || gid.is_some();
        // First, because it clears the setuid and setgid bits.
        if changes_hands {
            fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        match self.mode.filter(|mode| changes_hands || *mode != u32::from(now.stx_mode) & 0o7777) {
            // `fchmod` refuses a descriptor that was opened only as a path.
            Some(mode) => fs::chmod(fd_path(&file), Mode::from_raw_mode(mode)),
            None => Ok(()),
        }
    }
}

/// Copies the extended attributes, which include access control lists, as far as that is allowed.
pub(crate) fn copy_xattrs(from: impl AsFd, to: impl AsFd) {
    let (from, to) = (fd_path(&from), fd_path(&to));
    if !fs::listxattr_query(&from).is_ok_and(|length| length > 0) {
        return;
    }
    let (mut names, mut value) = (vec![0u8; MAX_XATTR_BYTES], vec![0u8; MAX_XATTR_BYTES]);
    let length = fs::listxattr(&from, &mut names).unwrap_or(0);
    // File capabilities were granted to the old content.
    for name in names[..length].split(|byte| *byte == 0).filter(|name| *name != b"security.capability") {
        if let Ok(length) = fs::getxattr(&from, name, &mut value) {
            let _ = fs::setxattr(&to, name, &value[..length], XattrFlags::empty());
        }
    }
}

impl FileOps {
    fn change(&self, Permissions { owner, group, mode }: &Permissions) -> Result<Change> {
        let (users, groups) = (&self.accounts.users, &self.accounts.groups);
        Ok(Change { uid: users.id(owner.as_deref())?, gid: groups.id(group.as_deref())?, mode: *mode })
    }

    /// What a session creates is its own, whichever owner the request names.
    pub(crate) fn change_for_new(&self, permissions: &Permissions) -> Result<Change> {
        match self.confinement() {
            Some(_) => Ok(Change { mode: permissions.mode, ..Change::default() }),
            None => self.change(permissions),
        }
    }

    pub fn set_permissions(&self, path: &str, permissions: &Permissions) -> Result<()> {
        let path = self.absolute(path)?;
        attempt("change the permissions of", &path, || {
            let place = self.locate(&path, Link::Follow)?;
            self.ensure_writable(&place)?;
            Ok(self.change(permissions)?.apply(place.node.ok_or(Errno::NOENT)?)?)
        })
    }

    /// Like `mkdir -p`. Each new level gets the owner, and a new last level the mode.
    pub fn make_directory(&self, path: &str, permissions: &Permissions) -> Result<()> {
        let path = self.absolute(path)?;
        attempt("make the directory", &path, || {
            let (mut place, change) = (self.locate(&path, Link::Follow)?, self.change_for_new(permissions)?);
            self.ensure_writable(&place)?;
            match &place.node {
                Some(node) if node.kind().is_dir() => return Ok(()),
                Some(_) => return Err(Error::other("a file of that name exists")),
                None => self
                    .allowance(&place.directory, TempLocation::Named)
                    .map_or(Ok(()), |mut room| room.spend(1))?,
            }
            let parents = self.make_parents(&mut place, change)?;
            self.make_child(&place.directory, &place.name, change).map(|_| parents.keep())
        })
    }
}
