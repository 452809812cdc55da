//! Writes a temporary file and then puts it in place, so that a failure leaves the old one whole.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;

use execd_sys::fd::fd_path;
use rustix::fs::{self, Access, AtFlags, CWD, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::confinement::{Allowance, TempLocation};
use crate::error::{Error, Result, with_context};
use crate::lookup::{FinalSymlink, ResolvedPath};
use crate::node::{Node, temporary_name};
use crate::permissions::{ModeAndOwner, Permissions, copy_xattrs};
use crate::read::ensure_regular;
use crate::target::FileOps;

/// A file's next content. Dropping it leaves no trace.
pub struct Draft<'a> {
    ops: &'a FileOps,
    resolved: ResolvedPath,
    change: ModeAndOwner,
    file: File,
    placement: Placement,
    allowance: Option<Box<dyn Allowance>>,
}

/// How a finished draft gets to its path.
enum Placement {
    /// The draft is an `O_TMPFILE`, so no one sees it, and it does not outlive a crash.
    Link,
    /// For filesystems without `O_TMPFILE`, such as overlays before Linux 6.10.
    Rename(TempName),
    /// For a file that can be written but not replaced. The draft is in the temporary directory.
    Overwrite,
}

/// A temporary name, which is unlinked when this is dropped.
struct TempName {
    directory: OwnedFd,
    name: OsString,
}

impl TempName {
    fn new(directory: &Node) -> io::Result<Self> {
        Ok(Self { directory: directory.fd.try_clone()?, name: temporary_name() })
    }

    fn rename_to(&self, resolved: &ResolvedPath) -> Result<()> {
        Ok(fs::renameat(&self.directory, &self.name, &resolved.directory, &resolved.name)?)
    }
}

impl Drop for TempName {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}

fn create(directory: &Node, mode: u32) -> Result<(File, Placement)> {
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let mode = Mode::from_raw_mode(mode);
    match fs::openat(directory, c".", flags | OFlags::TMPFILE, mode) {
        Err(Errno::NOTSUP) => {
            let temp_name = TempName::new(directory)?;
            let file = fs::openat(directory, &temp_name.name, flags | OFlags::CREATE | OFlags::EXCL, mode)?;
            Ok((file.into(), Placement::Rename(temp_name)))
        }
        file => Ok((file?.into(), Placement::Link)),
    }
}

/// Creates a file with the owner of `old`, to replace it. `None` if the caller has no right to.
fn create_replacement(
    resolved: &ResolvedPath,
    old: &Node,
    change: ModeAndOwner,
) -> Result<Option<(File, Placement)>> {
    let made = create(&resolved.directory, 0o600).and_then(|(file, placement)| {
        ModeAndOwner { mode: None, ..change.or(ModeAndOwner::of(&old.meta)) }.apply(&file)?;
        Ok((file, placement))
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
        with_context("write", &path, || {
            Draft::begin(
                self,
                self.locate(&path, FinalSymlink::Follow)?,
                self.change_for_new(permissions)?,
                false,
            )
        })
    }
}

impl<'a> Draft<'a> {
    pub(crate) fn begin(
        ops: &'a FileOps,
        resolved: ResolvedPath,
        change: ModeAndOwner,
        keep_inode: bool,
    ) -> Result<Self> {
        ops.ensure_writable(&resolved)?;
        let temporary = match &resolved.node {
            None => {
                let usual = if ops.confinement().is_some() { 0o644 } else { 0o777 };
                Some(create(&resolved.directory, change.mode.map_or(usual, |_| 0o600))?)
            }
            Some(old) => {
                ensure_regular(old)?;
                // A rename needs only the right to write the directory, so check the file's own mode here.
                fs::accessat(&resolved.directory, &resolved.name, Access::WRITE_OK, AtFlags::EACCESS)?;
                if keep_inode || resolved.is_mount_point() {
                    None
                } else {
                    create_replacement(&resolved, old, change)?
                }
            }
        };
        let (file, placement) = match temporary {
            Some(temporary) => temporary,
            None => (tempfile::tempfile()?, Placement::Overwrite),
        };
        let location = match placement {
            Placement::Link => TempLocation::Unnamed,
            Placement::Rename(_) => TempLocation::Named,
            Placement::Overwrite => TempLocation::Elsewhere,
        };
        let allowance = ops.allowance(resolved.innermost(), location);
        Ok(Self { ops, resolved, change, file, placement, allowance })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(allowance) = &mut self.allowance {
            allowance.spend(bytes.len() as u64)?;
        }
        with_context("write", &self.resolved.path, || Ok(self.file.write_all(bytes)?))
    }

    /// Puts the file in place, and only now makes the directories that lead to it.
    pub fn finish(mut self) -> Result<()> {
        with_context("write", &self.resolved.path.clone(), || match self.placement {
            Placement::Overwrite => self.overwrite(),
            _ => self.substitute(),
        })
    }

    fn substitute(&mut self) -> Result<()> {
        if let Some(old) = &self.resolved.node {
            copy_xattrs(old, &self.file);
        }
        self.change
            .or(self.resolved.node.as_ref().map(|old| ModeAndOwner::of(&old.meta)).unwrap_or_default())
            .apply(&self.file)?;
        let parents = self.ops.make_parents(&mut self.resolved, self.change)?;
        self.take_name().map(|()| parents.keep())
    }

    fn take_name(&self) -> Result<()> {
        self.resolved.ensure_movable()?;
        let resolved = &self.resolved;
        if let Placement::Rename(temp_name) = &self.placement {
            return temp_name.rename_to(resolved);
        }
        let link =
            |name| fs::linkat(CWD, fd_path(&self.file), &resolved.directory, name, AtFlags::SYMLINK_FOLLOW);
        match link(&resolved.name) {
            Err(Errno::EXIST) => {
                let temp_name = TempName::new(&resolved.directory)?;
                link(&temp_name.name)?;
                temp_name.rename_to(resolved)
            }
            linked => Ok(linked?),
        }
    }

    fn overwrite(&mut self) -> Result<()> {
        let target = self.ops.open_regular(&self.resolved.directory, &self.resolved.name, OFlags::WRONLY)?;
        let old_length = target.meta.size;
        let length = self.file.stream_position()?;
        let mut target = File::from(target.fd);
        // All that can fail comes before the first byte changes.
        if let Err(errno @ (Errno::NOSPC | Errno::DQUOT)) =
            fs::fallocate(&target, FallocateFlags::KEEP_SIZE, 0, length)
        {
            // Truncating frees the blocks that `fallocate` did get.
            target.set_len(old_length)?;
            return Err(errno.into());
        }
        self.change.apply(&target)?;
        self.file.rewind()?;
        io::copy(&mut self.file, &mut target)?;
        Ok(target.set_len(length)?)
    }
}
