//! Lists and searches directories: depth first, in byte order, following no symlink.
//!
//! This does not use `execd_sys::fs::walk`, which stats every entry. A search chooses by name and by the
//! kind that the directory gives, so it keeps, sorts and stats only the entries that it needs.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use execd_sys::fs::stat;
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::entry::Entry;
use crate::error::{Error, Result, with_context};
use crate::glob::Glob;
use crate::lookup::{FinalSymlink, ResolvedPath};
use crate::memory::ListingMemory;
use crate::node::Node;
use crate::target::FileOps;
use crate::tree::check_depth;

/// What a name takes besides its bytes: its place in a list, and the allocator's share.
const NAME_OVERHEAD_BYTES: usize = 56;

/// Chooses among the names in one directory.
pub trait Selector: Sized {
    fn wants(&self, name: &OsStr, is_directory: bool) -> bool;
    /// The selector for a subdirectory, if that is worth entering.
    fn inside(&self, name: &OsStr) -> Option<Self>;
}

/// Everything, this many levels down.
struct Levels(u64);

impl Selector for Levels {
    fn wants(&self, _: &OsStr, _: bool) -> bool {
        self.0 > 0
    }

    fn inside(&self, _: &OsStr) -> Option<Self> {
        (self.0 > 1).then(|| Self(self.0 - 1))
    }
}

type Visitor<'a> = &'a mut dyn FnMut(Entry) -> io::Result<()>;

struct Listing<'a> {
    ops: &'a FileOps,
    path: PathBuf,
    visit: Visitor<'a>,
    memory: ListingMemory,
}

impl Listing<'_> {
    fn descend(&mut self, directory: &Node, selector: &impl Selector, depth: usize) -> Result<()> {
        let held_above = self.memory.held;
        let mut chosen = Vec::new();
        directory.for_each_entry(|name, is_directory| {
            let is_wanted = selector.wants(name, is_directory);
            if is_wanted || is_directory {
                self.memory.add(name.len() + NAME_OVERHEAD_BYTES)?;
                chosen.push((name.to_owned(), is_wanted, is_directory));
            }
            Ok(())
        })?;
        chosen.sort_unstable();
        for (name, is_wanted, is_directory) in chosen {
            self.path.push(&name);
            match is_wanted.then(|| stat(directory, &name)) {
                None | Some(Err(Errno::NOENT | Errno::ACCESS)) => {}
                Some(meta) => (self.visit)(self.ops.describe(&self.path, &meta?))?,
            }
            if is_directory
                && let Some(inner) = selector.inside(&name)
                && let Some(child) = self.enter(directory, &name)?
            {
                check_depth(depth + 1)?;
                self.descend(&child, &inner, depth + 1)?;
            }
            self.path.pop();
        }
        self.memory.held = held_above;
        Ok(())
    }

    /// `None` for a directory that the caller may not read, or that has just been replaced.
    fn enter(&self, parent: &Node, name: &OsStr) -> Result<Option<Node>> {
        match self.ops.child(parent, name, OFlags::DIRECTORY) {
            Ok(Some(child)) if child.mount_id() != parent.mount_id() => {
                Ok(self.ops.area_of(parent, &child)?.map(|_| child))
            }
            Err(error) if matches!(error.errno(), Some(Errno::ACCESS | Errno::NOTDIR | Errno::LOOP)) => {
                Ok(None)
            }
            opened => opened,
        }
    }
}

impl FileOps {
    fn walk(&self, resolved: &ResolvedPath, selector: &impl Selector, visit: Visitor) -> Result<()> {
        let directory = Node::open(resolved.existing()?, c".", OFlags::DIRECTORY)?;
        Listing { ops: self, path: resolved.path.clone(), visit, memory: ListingMemory::new(self.reserve) }
            .descend(&directory, selector, 0)
    }

    /// Visits what lies up to `depth` levels below the directory at `path`.
    pub fn list(&self, path: &str, depth: u64, visit: Visitor) -> Result<()> {
        let path = self.absolute(path)?;
        with_context("list", &path, || {
            let resolved = self.find(&path, FinalSymlink::Keep)?;
            match resolved.existing()?.kind() {
                kind if kind.is_dir() => self.walk(&resolved, &Levels(depth), visit),
                kind if kind.is_symlink() => {
                    Err(Error::Invalid(format!("{path:?} is a symlink; list its target")))
                }
                _ => Err(Error::Invalid(format!("{path:?} is not a directory"))),
            }
        })
    }

    /// Visits all but directories that match `pattern`: by name or, if it has a `/`, by their path
    /// below `path`.
    pub fn search(&self, path: &str, pattern: &str, visit: Visitor) -> Result<()> {
        let path = self.absolute(path)?;
        with_context("search", &path, || {
            let malformed = |cause| Error::other(format!("the pattern {pattern:?} is malformed: {cause}"));
            let glob = Glob::new(pattern).map_err(malformed)?;
            let resolved = self.find(&path, FinalSymlink::Keep)?;
            match resolved.existing()? {
                node if node.kind().is_dir() => self.walk(&resolved, &glob.start(), visit),
                node if glob.start().wants(&resolved.name, false) => {
                    Ok(visit(self.describe(&path, &node.meta))?)
                }
                _ => Ok(()),
            }
        })
    }
}
