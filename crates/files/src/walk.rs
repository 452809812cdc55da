//! Lists and searches directories: depth first, in byte order, following no symlink.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::entry::Entry;
use crate::error::{Error, Result, attempt};
use crate::glob::Glob;
use crate::lookup::{Link, ResolvedPath};
use crate::memory::Memory;
use crate::node::{Node, stat};
use crate::site::FileOps;

/// As deep as a path can reach. Each level holds a descriptor.
const MAX_DEPTH: usize = 2048;
/// What a name takes besides its bytes: its place in a list, and the allocator's share.
const NAME_OVERHEAD_BYTES: usize = 56;

/// The depth of what lies in a directory at `depth`.
pub fn deeper(depth: usize) -> Result<usize> {
    if depth < MAX_DEPTH {
        Ok(depth + 1)
    } else {
        Err(Error::other(format!("it is over {MAX_DEPTH} levels deep")))
    }
}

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

struct Walk<'a> {
    tree: &'a FileOps,
    path: PathBuf,
    visit: Visitor<'a>,
    memory: Memory,
}

impl Walk<'_> {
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
                Some(stat) => (self.visit)(self.tree.describe(&self.path, &stat?))?,
            }
            if is_directory
                && let Some(inner) = selector.inside(&name)
                && let Some(child) = self.enter(directory, &name)?
            {
                self.descend(&child, &inner, deeper(depth)?)?;
            }
            self.path.pop();
        }
        self.memory.held = held_above;
        Ok(())
    }

    /// `None` for a directory that is closed to the caller, or is one no longer.
    fn enter(&self, parent: &Node, name: &OsStr) -> Result<Option<Node>> {
        match self.tree.child(parent, name, OFlags::DIRECTORY) {
            Ok(Some(child)) if child.mount() != parent.mount() => {
                Ok(self.tree.area_of(parent, &child)?.map(|_| child))
            }
            Err(error) if matches!(error.errno(), Some(Errno::ACCESS | Errno::NOTDIR | Errno::LOOP)) => {
                Ok(None)
            }
            opened => opened,
        }
    }
}

impl FileOps {
    fn walk(&self, place: &ResolvedPath, selector: &impl Selector, visit: Visitor) -> Result<()> {
        let directory = Node::open(place.existing()?, c".", OFlags::DIRECTORY)?;
        Walk { tree: self, path: place.path.clone(), visit, memory: Memory::new(self.reserve) }
            .descend(&directory, selector, 0)
    }

    /// Visits what lies up to `depth` levels below the directory at `path`.
    pub fn list(&self, path: &str, depth: u64, visit: Visitor) -> Result<()> {
        let path = self.absolute(path)?;
        attempt("list", &path, || {
            let place = self.find(&path, Link::Keep)?;
            match place.existing()?.kind() {
                kind if kind.is_dir() => self.walk(&place, &Levels(depth), visit),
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
        attempt("search", &path, || {
            let malformed = |cause| Error::other(format!("the pattern {pattern:?} is malformed: {cause}"));
            let (glob, place) = (Glob::new(pattern).map_err(malformed)?, self.find(&path, Link::Keep)?);
            match place.existing()? {
                node if node.kind().is_dir() => self.walk(&place, &glob.start(), visit),
                node if glob.start().wants(&place.name, false) => {
                    Ok(visit(self.describe(&path, &node.stat))?)
                }
                _ => Ok(()),
            }
        })
    }
}
