//! Moves files and trees, by copying them where the kernel cannot rename.

use std::ffi::OsStr;

use execd_sys::fs::{Found, Order, TreeAccess, copy_file, walk};
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::confinement::{Allowance, TempLocation};
use crate::error::{Error, Result, with_context};
use crate::lookup::{FinalSymlink, ResolvedPath};
use crate::node::{Node, temporary_name};
use crate::permissions::{ModeAndOwner, copy_xattrs};
use crate::target::FileOps;
use crate::tree::SameMount;

/// How much is copied between two checks of the quota and of whether the session has ended.
const STEP_BYTES: u64 = 8 << 20;
/// About what a name costs on disk, whatever it holds.
const ENTRY_BYTES: u64 = 4096;

impl FileOps {
    /// Makes the destination's parents. Only in a session does it replace what is there.
    pub fn rename(&self, source: &str, destination: &str) -> Result<()> {
        let source = self.absolute(source)?;
        let destination = self.absolute(destination)?;
        with_context(&format!("move {source:?} to"), &destination, || {
            let from = self.find(&source, FinalSymlink::Keep)?;
            let mut to = self.locate(&destination, FinalSymlink::Keep)?;
            from.existing()?;
            for resolved in [&from, &to] {
                self.ensure_writable(resolved)?;
                resolved.ensure_movable()?;
            }
            if destination != source && destination.starts_with(&source) {
                return Err(Error::Invalid(format!("{source:?} cannot be moved into itself")));
            }
            let parents = self.make_parents(&mut to, ModeAndOwner::default())?;
            to.ensure_movable()?;
            if to.node.is_some() && self.confinement().is_none() {
                return Err(Error::other("the destination exists"));
            }
            match self.put(&from.directory, &from.name, &to) {
                // Another mount, or a lower directory of an overlay that was mounted without root.
                Err(Errno::XDEV) => self.move_by_copy(&from, &to),
                moved => Ok(moved?),
            }
            .map(|()| parents.keep())
        })
    }

    fn put(&self, directory: &Node, name: &OsStr, to: &ResolvedPath) -> rustix::io::Result<()> {
        if self.confinement().is_none() {
            match fs::renameat_with(directory, name, &to.directory, &to.name, RenameFlags::NOREPLACE) {
                // Not every filesystem knows the flag.
                Err(Errno::INVAL) => {}
                moved => return moved,
            }
        }
        fs::renameat(directory, name, &to.directory, &to.name)
    }

    /// The source is removed only once its copy is whole and in place.
    fn move_by_copy(&self, from: &ResolvedPath, to: &ResolvedPath) -> Result<()> {
        fs::accessat(&from.directory, c".", Access::WRITE_OK, AtFlags::EACCESS)?;
        if from.directory.meta.is_same_file(&to.directory.meta) && from.name == to.name {
            return Err(Error::Invalid(format!("{:?} and {:?} are the same file", from.path, to.path)));
        }
        let temporary = temporary_name();
        let allowance = self.allowance(&to.directory, TempLocation::Named);
        let mut copier = Copier { ops: self, to, temporary: &temporary, allowance, directories: Vec::new() };
        let copied = walk(&SameMount(self), &from.directory, &from.name, |order, found| {
            match order {
                Order::Pre => copier.create(&found),
                Order::Post => copier.copy_attributes(&found),
            }
            .map(|()| true)
        });
        // A copy that failed for lack of fds can be removed only once these are closed.
        copier.directories.clear();
        if let Err(error) = copied.and_then(|()| Ok(self.put(&to.directory, &temporary, to)?)) {
            let _ = self.remove_entry(&to.directory, &temporary);
            return Err(error);
        }
        self.remove_entry(&from.directory, &from.name)
    }
}

/// Copies a tree to a temporary name beside its destination.
struct Copier<'a> {
    ops: &'a FileOps,
    to: &'a ResolvedPath,
    temporary: &'a OsStr,
    allowance: Option<Box<dyn Allowance>>,
    /// The copies of the directories that the walk is in, outermost first.
    directories: Vec<Node>,
}

impl Copier<'_> {
    fn create(&mut self, &Found { parent, name, meta, .. }: &Found<Node>) -> Result<()> {
        if meta.is_same_file(&self.to.directory.meta) {
            return Err(Error::Invalid(format!(
                "moving to {:?} would put a directory into itself",
                self.to.path
            )));
        }
        let (directory, new_name) = match self.directories.last() {
            Some(directory) => (directory, name),
            None => (&self.to.directory, self.temporary),
        };
        let mut spend = |bytes| {
            self.ops.ensure_alive()?;
            self.allowance.as_mut().map_or(Ok(()), |allowance| allowance.spend(bytes))
        };
        spend(ENTRY_BYTES)?;
        match meta.kind {
            FileType::RegularFile => {
                let old = self.ops.open_regular(parent, name, OFlags::RDONLY)?;
                copy_file(&old.fd.into(), &old.meta, directory, new_name, STEP_BYTES, spend)?;
            }
            FileType::Symlink => {
                fs::symlinkat(fs::readlinkat(parent, name, Vec::new())?, directory, new_name)?
            }
            FileType::Directory => {
                fs::mkdirat(directory, new_name, Mode::RWXU)?;
                let new = self.open_copy(directory, new_name, meta.kind)?;
                self.directories.push(new);
            }
            kind => {
                fs::mknodat(directory, new_name, kind, Mode::empty(), fs::makedev(meta.rdev.0, meta.rdev.1))?
            }
        }
        Ok(())
    }

    fn open_copy(&self, directory: &Node, name: &OsStr, kind: FileType) -> Result<Node> {
        let new = SameMount(self.ops).open(directory, name)?.filter(|new| new.kind() == kind);
        new.ok_or_else(|| Error::other("the copy has just been replaced"))
    }

    /// For a directory this comes after its content, since its mode may forbid writing.
    fn copy_attributes(&mut self, &Found { parent, name, meta, .. }: &Found<Node>) -> Result<()> {
        let opened = self.directories.pop_if(|_| meta.is_dir());
        let (directory, new_name) = match self.directories.last() {
            Some(directory) => (directory, name),
            None => (&self.to.directory, self.temporary),
        };
        let new = opened.map_or_else(|| self.open_copy(directory, new_name, meta.kind), Ok)?;
        // As with `mv`, a copy that cannot keep its owner becomes the caller's, without setuid bits.
        let keeps_owner = ModeAndOwner { mode: None, ..ModeAndOwner::of(meta) }.apply(&new).is_ok();
        if !meta.kind.is_symlink() {
            if let Some(old) = SameMount(self.ops).open(parent, name)? {
                copy_xattrs(&old, &new);
            }
            let mode = meta.mode & if keeps_owner { 0o7777 } else { 0o1777 };
            ModeAndOwner { mode: Some(mode), ..ModeAndOwner::default() }.apply(&new)?;
        }
        Ok(fs::utimensat(directory, new_name, &meta.times().into(), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
