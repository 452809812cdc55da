//! Owners and modes: setting them, and making directories that have them.

use std::os::fd::AsFd;

use execd_sys::fd::fd_path;
use execd_sys::fs::{Meta, stat, xattr};
use rustix::fs::{self, AtFlags, Gid, Mode, Uid};
use rustix::io::Errno;

use crate::confinement::TempLocation;
use crate::error::{Error, Result, with_context};
use crate::lookup::FinalSymlink;
use crate::target::FileOps;

/// What a request asks for. What is absent stays as it is.
#[derive(Debug, Default)]
pub struct Permissions {
    pub owner: Option<String>,
    pub group: Option<String>,
    pub mode: Option<u32>,
}

/// [`Permissions`] with the names looked up.
#[derive(Clone, Copy, Default)]
pub(crate) struct ModeAndOwner {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl ModeAndOwner {
    /// The owner, group and mode of an existing file.
    pub fn of(meta: &Meta) -> Self {
        Self { uid: Some(meta.uid), gid: Some(meta.gid), mode: Some(meta.mode) }
    }

    pub fn or(self, fallback: Self) -> Self {
        Self {
            uid: self.uid.or(fallback.uid),
            gid: self.gid.or(fallback.gid),
            mode: self.mode.or(fallback.mode),
        }
    }

    /// Touches only what differs, since any change copies a file into an overlay's layer.
    pub fn apply(self, file: impl AsFd) -> rustix::io::Result<()> {
        let now = stat(&file, c"")?;
        let uid = self.uid.filter(|uid| *uid != now.uid).map(Uid::from_raw);
        let gid = self.gid.filter(|gid| *gid != now.gid).map(Gid::from_raw);
        let changes_owner = uid.is_some() || gid.is_some();
        // The owner changes first, because that clears the setuid and setgid bits.
        if changes_owner {
            fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        match self.mode.filter(|mode| changes_owner || *mode != now.mode) {
            // `fchmod` refuses an `O_PATH` fd.
            Some(mode) => fs::chmod(fd_path(&file), Mode::from_raw_mode(mode)),
            None => Ok(()),
        }
    }
}

/// Copies the extended attributes, which include access control lists, as far as that is allowed.
pub(crate) fn copy_xattrs(from: impl AsFd, to: impl AsFd) {
    // File capabilities were granted to the old content.
    let names =
        xattr::names(&from).unwrap_or_default().into_iter().filter(|name| name != "security.capability");
    let xattrs = names.filter_map(|name| xattr::value(&from, &name).ok().map(|value| (name, value)));
    let _ = xattr::set_all(to, xattrs, |_, _| Ok(()));
}

impl FileOps {
    fn change(&self, Permissions { owner, group, mode }: &Permissions) -> Result<ModeAndOwner> {
        let users = &self.accounts.users;
        let groups = &self.accounts.groups;
        Ok(ModeAndOwner { uid: users.id(owner.as_deref())?, gid: groups.id(group.as_deref())?, mode: *mode })
    }

    /// What a session creates is its own, whichever owner the request names. One on an image has other users,
    /// unless its user namespace maps only its own id.
    pub(crate) fn change_for_new(&self, permissions: &Permissions) -> Result<ModeAndOwner> {
        let sandbox = self.confinement().map(|confinement| &confinement.sandbox);
        match sandbox.filter(|sandbox| !sandbox.has_own_accounts || sandbox.identity.mapped) {
            Some(_) => Ok(ModeAndOwner { mode: permissions.mode, ..ModeAndOwner::default() }),
            None => self.change(permissions),
        }
    }

    pub fn set_permissions(&self, path: &str, permissions: &Permissions) -> Result<()> {
        let path = self.absolute(path)?;
        with_context("change the permissions of", &path, || {
            let resolved = self.locate(&path, FinalSymlink::Follow)?;
            self.ensure_writable(&resolved)?;
            Ok(self.change(permissions)?.apply(resolved.node.ok_or(Errno::NOENT)?)?)
        })
    }

    /// Like `mkdir -p`. Each new level gets the owner, and a new last level the mode.
    pub fn make_directory(&self, path: &str, permissions: &Permissions) -> Result<()> {
        let path = self.absolute(path)?;
        with_context("make the directory", &path, || {
            let mut resolved = self.locate(&path, FinalSymlink::Follow)?;
            let change = self.change_for_new(permissions)?;
            self.ensure_writable(&resolved)?;
            match &resolved.node {
                Some(node) if node.kind().is_dir() => return Ok(()),
                Some(_) => return Err(Error::other("a file of that name exists")),
                None => self
                    .allowance(&resolved.directory, TempLocation::Named)
                    .map_or(Ok(()), |mut allowance| allowance.spend(1))?,
            }
            let parents = self.make_parents(&mut resolved, change)?;
            self.make_child(&resolved.directory, &resolved.name, change).map(|_| parents.keep())
        })
    }
}
