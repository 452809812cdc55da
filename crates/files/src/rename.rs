//! Moves files and trees, by copying them where the kernel cannot rename.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags, RenameFlags, StatxTimestamp, Timespec};
use rustix::io::Errno;

use crate::confinement::{Allowance, TempLocation};
use crate::error::{Error, Result, attempt};
use crate::lookup::{Link, ResolvedPath};
use crate::node::{Node, temporary_name};
use crate::permissions::{Change, copy_xattrs};
use crate::site::FileOps;
use crate::walk::deeper;

/// How much is copied between two looks at the quota and at whether the session lives.
const STRIDE_BYTES: u64 = 8 << 20;
/// About what a name costs on disk, whatever it holds.
const ENTRY_BYTES: u64 = 4096;

impl FileOps {
    /// Makes the destination's parents. Only in a session does it replace what is there.
    pub fn rename(&self, source: &str, destination: &str) -> Result<()> {
        let (source, destination) = (self.absolute(source)?, self.absolute(destination)?);
        attempt(&format!("move {source:?} to"), &destination, || {
            let (from, mut to) = (self.find(&source, Link::Keep)?, self.locate(&destination, Link::Keep)?);
            from.existing()?;
            for place in [&from, &to] {
                self.ensure_writable(place)?;
                place.ensure_movable()?;
            }
            if destination != source && destination.starts_with(&source) {
                return Err(Error::Invalid(format!("{source:?} cannot be moved into itself")));
            }
            let parents = self.make_parents(&mut to, Change::default())?;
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

    /// The source goes only once its copy is whole and in place.
    fn move_by_copy(&self, from: &ResolvedPath, to: &ResolvedPath) -> Result<()> {
        fs::accessat(&from.directory, c".", Access::WRITE_OK, AtFlags::EACCESS)?;
        if from.directory.is(&to.directory) && from.name == to.name {
            return Err(Error::Invalid(format!("{:?} and {:?} are the same file", from.path, to.path)));
        }
        let aside = temporary_name();
        let mut copier =
            Copier { tree: self, to, allowance: self.allowance(&to.directory, TempLocation::Named) };
        let copied = copier.copy((&from.directory, &from.name), (&to.directory, &aside), 0);
        if let Err(error) = copied.and_then(|()| Ok(self.put(&to.directory, &aside, to)?)) {
            drop(self.erase(&to.directory, &aside, 0));
            return Err(error);
        }
        self.erase(&from.directory, &from.name, 0)
    }
}

struct Copier<'a> {
    tree: &'a FileOps,
    to: &'a ResolvedPath,
    allowance: Option<Box<dyn Allowance>>,
}

/// A name in a directory.
type Spot<'a> = (&'a Node, &'a OsStr);

impl Copier<'_> {
    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.tree.proceed()?;
        self.allowance.as_mut().map_or(Ok(()), |allowance| allowance.spend(bytes))
    }

    fn copy(&mut self, from: Spot, (directory, name): Spot, depth: usize) -> Result<()> {
        let Some(old) = self.tree.own_child(from.0, from.1)? else { return Ok(()) };
        if old.is(&self.to.directory) {
            return Err(Error::Invalid(format!(
                "moving to {:?} would put a directory into itself",
                self.to.path
            )));
        }
        self.spend(ENTRY_BYTES)?;
        match old.kind() {
            FileType::RegularFile => self.copy_content(from, (directory, name))?,
            FileType::Symlink => fs::symlinkat(fs::readlinkat(&old, c"", Vec::new())?, directory, name)?,
            FileType::Directory => fs::mkdirat(directory, name, Mode::RWXU)?,
            kind => {
                let device = fs::makedev(old.stat.stx_rdev_major, old.stat.stx_rdev_minor);
                fs::mknodat(directory, name, kind, Mode::empty(), device)?;
            }
        }
        let new = self.tree.own_child(directory, name)?.filter(|new| new.kind() == old.kind());
        let new = new.ok_or_else(|| Error::other("the copy has just been replaced"))?;
        if old.kind().is_dir() {
            for inner in old.names()? {
                let inner = inner?;
                self.copy((&old, &inner), (&new, &inner), deeper(depth)?)?;
            }
        }
        // As with `mv`, a copy that cannot keep its owner becomes the caller's, without setuid bits.
        let keeps_owner = Change { mode: None, ..Change::like(&old) }.apply(&new).is_ok();
        if !old.kind().is_symlink() {
            copy_xattrs(&old, &new);
            let mode = old.mode() & if keeps_owner { 0o7777 } else { 0o1777 };
            Change { mode: Some(mode), ..Change::default() }.apply(&new)?;
        }
        let time = |stamp: StatxTimestamp| Timespec { tv_sec: stamp.tv_sec, tv_nsec: stamp.tv_nsec.into() };
        let times = fs::Timestamps {
            last_access: time(old.stat.stx_atime),
            last_modification: time(old.stat.stx_mtime),
        };
        Ok(fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn copy_content(&mut self, from: Spot, (directory, name): Spot) -> Result<()> {
        let old = self.tree.open_regular(from.0, from.1, OFlags::RDONLY)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut new = File::from(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?);
        let (mut left, old) = (old.stat.stx_size, File::from(old.fd));
        loop {
            self.spend(left.min(STRIDE_BYTES))?;
            match io::copy(&mut (&old).take(STRIDE_BYTES), &mut new)? {
                STRIDE_BYTES => left = left.saturating_sub(STRIDE_BYTES),
                _ => return Ok(()),
            }
        }
    }
}
