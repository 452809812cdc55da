//! Writes a file aside and then puts it in place, so that a failure leaves the old one whole.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;

use execd_sys::fd::fd_path;
use rustix::fs::{self, Access, AtFlags, CWD, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::confinement::{Allowance, TempLocation};
use crate::error::{Error, Result, attempt};
use crate::lookup::{Link, ResolvedPath};
use crate::node::{Node, temporary_name};
use crate::permissions::{Change, Permissions, copy_xattrs};
use crate::read::ensure_regular;
use crate::site::FileOps;

/// A file's next content. Dropping it leaves no trace.
pub struct Draft<'a> {
    tree: &'a FileOps,
    place: ResolvedPath,
    change: Change,
    file: File,
    landing: Landing,
    allowance: Option<Box<dyn Allowance>>,
}

enum Landing {
    /// The draft has no name, so no one sees it, and it does not outlive a crash.
    Link,
    /// For filesystems that have no such files, as overlays before Linux 6.10.
    Rename(Alias),
    /// For a file that can be written but not replaced. The draft is in the temporary directory.
    Overwrite,
}

/// A temporary name, which goes when this is dropped.
struct Alias {
    directory: OwnedFd,
    name: OsString,
}

impl Alias {
    fn new(directory: &Node) -> io::Result<Self> {
        Ok(Self { directory: directory.fd.try_clone()?, name: temporary_name() })
    }

    fn rename_to(&self, place: &ResolvedPath) -> Result<()> {
        Ok(fs::renameat(&self.directory, &self.name, &place.directory, &place.name)?)
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}

fn create(directory: &Node, mode: u32) -> Result<(File, Landing)> {
    let (flags, mode) = (OFlags::WRONLY | OFlags::CLOEXEC, Mode::from_raw_mode(mode));
    match fs::openat(directory, c".", flags | OFlags::TMPFILE, mode) {
        Err(Errno::NOTSUP) => {
            let alias = Alias::new(directory)?;
            let file = fs::openat(directory, &alias.name, flags | OFlags::CREATE | OFlags::EXCL, mode)?;
            Ok((file.into(), Landing::Rename(alias)))
        }
        file => Ok((file?.into(), Landing::Link)),
    }
}

/// A file that can take the place of `old`, unless the caller has no right to make one.
fn create_successor(place: &ResolvedPath, old: &Node, change: Change) -> Result<Option<(File, Landing)>> {
    let made = create(&place.directory, 0o600).and_then(|(file, landing)| {
        Change { mode: None, ..change.or(Change::like(old)) }.apply(&file)?;
        Ok((file, landing))
    });
    match made {
        Err(error) if matches!(error.errno(), Some(Errno::ACCESS | Errno::PERM)) => Ok(None),
        made => made.map(Some),
    }
}

impl FileOps {
    /// Begins to write the file at `path`, following symlinks.
    pub fn draft(&self, path: &str, permissions: &Permissions) -> Result<Draft<'_>> {
        if path.ends_with('/') {
            return Err(Error::Invalid(format!("{path:?} names a directory, not a file")));
        }
        let path = self.absolute(path)?;
        attempt("write", &path, || {
            Draft::begin(self, self.locate(&path, Link::Follow)?, self.change_for_new(permissions)?, false)
        })
    }
}

impl<'a> Draft<'a> {
    pub(crate) fn begin(
        tree: &'a FileOps,
        place: ResolvedPath,
        change: Change,
        keep_inode: bool,
    ) -> Result<Self> {
        tree.ensure_writable(&place)?;
        let aside = match &place.node {
            None => {
                let usual = if tree.confinement().is_some() { 0o644 } else { 0o777 };
                Some(create(&place.directory, change.mode.map_or(usual, |_| 0o600))?)
            }
            Some(old) => {
                ensure_regular(old)?;
                // A rename asks only for the right to change the directory.
                fs::accessat(&place.directory, &place.name, Access::WRITE_OK, AtFlags::EACCESS)?;
                if keep_inode || place.is_mount_point() {
                    None
                } else {
                    create_successor(&place, old, change)?
                }
            }
        };
        let (file, landing) = match aside {
            Some(aside) => aside,
            None => (tempfile::tempfile()?, Landing::Overwrite),
        };
        let medium = match landing {
            Landing::Link => TempLocation::Unnamed,
            Landing::Rename(_) => TempLocation::Named,
            Landing::Overwrite => TempLocation::Elsewhere,
        };
        let allowance = tree.allowance(place.innermost(), medium);
        Ok(Self { tree, place, change, file, landing, allowance })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(allowance) = &mut self.allowance {
            allowance.spend(bytes.len() as u64)?;
        }
        attempt("write", &self.place.path, || Ok(self.file.write_all(bytes)?))
    }

    /// Puts the file in place, and only now makes the directories that lead to it.
    pub fn finish(mut self) -> Result<()> {
        attempt("write", &self.place.path.clone(), || match self.landing {
            Landing::Overwrite => self.overwrite(),
            _ => self.substitute(),
        })
    }

    fn substitute(&mut self) -> Result<()> {
        if let Some(old) = &self.place.node {
            copy_xattrs(old, &self.file);
        }
        self.change.or(self.place.node.as_ref().map(Change::like).unwrap_or_default()).apply(&self.file)?;
        let parents = self.tree.make_parents(&mut self.place, self.change)?;
        self.take_name().map(|()| parents.keep())
    }

    fn take_name(&self) -> Result<()> {
        self.place.ensure_movable()?;
        let place = &self.place;
        if let Landing::Rename(alias) = &self.landing {
            return alias.rename_to(place);
        }
        let link =
            |name| fs::linkat(CWD, fd_path(&self.file), &place.directory, name, AtFlags::SYMLINK_FOLLOW);
        match link(&place.name) {
            Err(Errno::EXIST) => {
                let alias = Alias::new(&place.directory)?;
                link(&alias.name)?;
                alias.rename_to(place)
            }
            linked => Ok(linked?),
        }
    }

    fn overwrite(&mut self) -> Result<()> {
        let target = self.tree.open_regular(&self.place.directory, &self.place.name, OFlags::WRONLY)?;
        let (old_length, length) = (target.stat.stx_size, self.file.stream_position()?);
        let mut target = File::from(target.fd);
        // All that can fail comes before the first byte changes.
        if let Err(errno @ (Errno::NOSPC | Errno::DQUOT)) =
            fs::fallocate(&target, FallocateFlags::KEEP_SIZE, 0, length)
        {
            // This gives back the blocks that it did get.
            target.set_len(old_length)?;
            return Err(errno.into());
        }
        self.change.apply(&target)?;
        self.file.rewind()?;
        io::copy(&mut self.file, &mut target)?;
        Ok(target.set_len(length)?)
    }
}
