//! Finds the directory and the name that a path leads to. Every operation starts here.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstatvfs, mkdirat, readlinkat, unlinkat,
};
use rustix::io::Errno;

use crate::confinement::{Allowance, TempLocation};
use crate::error::{Error, Result};
use crate::node::{Node, open_resolving};
use crate::permissions::ModeAndOwner;
use crate::target::{FileOps, Resolver};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

/// What to do with a symlink at the end of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FinalSymlink {
    Follow,
    Keep,
}

pub struct ResolvedPath {
    /// As the request has it, for messages.
    pub path: PathBuf,
    /// The deepest directory on the way that exists.
    pub directory: Node,
    /// The directories between that one and `name`, none of which exists.
    pub missing: Vec<OsString>,
    pub name: OsString,
    pub node: Option<Node>,
}

impl ResolvedPath {
    pub fn existing(&self) -> Result<&Node> {
        self.node.as_ref().ok_or_else(|| Error::NotFound(self.path.clone()))
    }

    /// The file, or else the directory in which it would be made.
    pub fn innermost(&self) -> &Node {
        self.node.as_ref().unwrap_or(&self.directory)
    }

    pub fn is_mount_point(&self) -> bool {
        self.innermost().mount_id() != self.directory.mount_id()
    }

    /// The kernel guards only the mount points of the caller's own namespace. Removing or renaming
    /// one of a sandbox would succeed, and act on what the mount covers.
    pub fn ensure_movable(&self) -> Result<()> {
        if self.is_mount_point() || self.name == "." {
            return Err(Error::Invalid(format!("{:?} is a mount point", self.path)));
        }
        Ok(())
    }
}

impl FileOps {
    fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<Node> {
        let flags = flags | OFlags::PATH;
        match &self.resolver {
            Resolver::Host => Node::open(CWD, path, flags),
            // Any thread may follow the links in /proc/self, whatever its identity.
            Resolver::Identity { .. } => {
                match open_resolving(CWD, path, flags, ResolveFlags::NO_MAGICLINKS) {
                    Err(Errno::NOSYS) => Node::open(CWD, path, flags),
                    opened => opened,
                }
            }
            Resolver::Session(confinement) => confinement.open(path, flags),
        }
    }

    /// Opens `name` in `directory`, if it is there. Follows no symlink and waits for no FIFO.
    pub(crate) fn child(&self, directory: &Node, name: &OsStr, flags: OFlags) -> Result<Option<Node>> {
        let opened =
            Node::open(directory, name, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY);
        self.ensure_alive()?;
        match opened {
            Err(Errno::NOENT) => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    /// `None` if a session may not go there. Outside a session, all is one area.
    pub(crate) fn area_of(&self, directory: &Node, node: &Node) -> Result<Option<u64>> {
        self.confinement().map_or(Ok(Some(0)), |confinement| confinement.area_of(directory, node))
    }

    /// The kernel resolves the directories. The last name is opened separately, since a write needs
    /// the directory that holds it.
    pub(crate) fn locate(&self, path: &Path, link: FinalSymlink) -> Result<ResolvedPath> {
        self.ensure_not_lost(path)?;
        let mut here = path.to_owned();
        // The names below `here`, last first.
        let mut below: Vec<OsString> = Vec::new();
        // An error on the way. It is reported only once the path is known to lie in an area.
        let mut path_error = None;
        let mut symlinks = 0;
        let mut link_area = None;
        loop {
            let (parent, name) = here.parent().zip(here.file_name()).unwrap_or((&here, ".".as_ref()));
            let opened = self
                .open(parent, OFlags::DIRECTORY)
                .map_err(Error::from)
                .and_then(|directory| Ok((self.child(&directory, name, OFlags::PATH)?, directory)));
            let (node, directory) = match opened {
                Err(error) if name != "." && error.errno().is_some() => {
                    path_error = path_error.or(error.errno().filter(|errno| *errno != Errno::NOENT));
                    below.push(name.into());
                    here.pop();
                    continue;
                }
                Err(error) if error.errno() == Some(Errno::NOENT) => {
                    return Err(Error::NotFound(path.into()));
                }
                opened => opened?,
            };
            let area = self.area_of(&directory, node.as_ref().unwrap_or(&directory))?;
            if let Some(symlink) = node.as_ref().filter(|node| node.kind().is_symlink())
                && (link == FinalSymlink::Follow || !below.is_empty())
            {
                // The kernel may refuse a link that can be read, as `protected_symlinks` has it.
                path_error = path_error
                    .or(self.open(&here, OFlags::empty()).err().filter(|errno| *errno != Errno::NOENT));
                symlinks += 1;
                if symlinks > MAX_SYMLINKS {
                    return Err(Error::Invalid(format!("{path:?} leads through too many symlinks")));
                }
                link_area = link_area.or(area);
                here = parent.join(OsString::from_vec(readlinkat(symlink, c"", Vec::new())?.into_bytes()));
                continue;
            }
            // A link that dangles into another area was most likely aimed at a file of the host.
            let is_whole = node.is_some() && below.is_empty();
            if area.is_none() || !is_whole && link_area.is_some_and(|start| Some(start) != area) {
                return Err(Error::Outside(path.into()));
            }
            if let Some(errno) = path_error {
                return Err(errno.into());
            }
            let mut missing = vec![name.to_owned()];
            missing.extend(below.into_iter().rev());
            let name = missing.pop().expect("it began with a name");
            // If a parent has appeared just now, making it will find it.
            let node = node.filter(|_| is_whole);
            return Ok(ResolvedPath { path: path.into(), directory, missing, name, node });
        }
    }

    /// As `locate`, for work that creates nothing: a path below a file is `NotFound`, not `ENOTDIR`.
    pub(crate) fn find(&self, path: &Path, link: FinalSymlink) -> Result<ResolvedPath> {
        match self.locate(path, link) {
            Err(error) if error.errno() == Some(Errno::NOTDIR) => Err(Error::NotFound(path.into())),
            located => located,
        }
    }

    pub(crate) fn ensure_writable(&self, resolved: &ResolvedPath) -> Result<()> {
        if self.confinement().is_some()
            && fstatvfs(resolved.innermost())?.f_flag.contains(StatVfsMountFlags::RDONLY)
        {
            return Err(Error::ReadOnly(resolved.path.clone()));
        }
        Ok(())
    }

    pub(crate) fn allowance(&self, node: &Node, location: TempLocation) -> Option<Box<dyn Allowance>> {
        self.confinement()?.allowance(node, location)
    }

    /// Makes a directory unless there is one. `change` applies only to a new one.
    pub(crate) fn make_child(&self, parent: &Node, name: &OsStr, change: ModeAndOwner) -> Result<Node> {
        // The mode is never wider than was asked for, even for a moment.
        let is_new = match mkdirat(parent, name, Mode::from_raw_mode(change.mode.unwrap_or(0o755))) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        let directory = self.child(parent, name, OFlags::PATH | OFlags::DIRECTORY)?.ok_or(Errno::NOENT)?;
        if is_new {
            change.apply(&directory)?;
        }
        Ok(directory)
    }

    /// Makes the missing directories, with the owner that `change` names, and then looks up the last name
    /// again.
    pub(crate) fn make_parents(
        &self,
        resolved: &mut ResolvedPath,
        change: ModeAndOwner,
    ) -> Result<NewParents> {
        let mut made = NewParents(Vec::new());
        for name in std::mem::take(&mut resolved.missing) {
            let directory =
                self.make_child(&resolved.directory, &name, ModeAndOwner { mode: None, ..change })?;
            if self.area_of(&resolved.directory, &directory)?.is_none() {
                return Err(Error::Outside(resolved.path.clone()));
            }
            made.0.push((std::mem::replace(&mut resolved.directory, directory), name));
        }
        resolved.node = self.child(&resolved.directory, &resolved.name, OFlags::PATH)?;
        Ok(made)
    }
}

/// Directories, each as its parent and name. Unless they are kept, the empty ones are removed when this
/// is dropped.
#[must_use]
pub(crate) struct NewParents(Vec<(Node, OsString)>);

impl NewParents {
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for NewParents {
    fn drop(&mut self) {
        for (parent, name) in self.0.iter().rev() {
            let _ = unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}
