//! Immutable layers from the image store, which lie under a session's own in place of a host directory.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use execd_sys::IoContext;
use execd_sys::fs::Meta;
use rustix::io::Errno;

use crate::directory::{Directory, Need};
use crate::lookup::{LevelDir, Lookup};
use crate::markers::Markers;
use crate::merged::MergedDir;

/// As many as the kernel follows in one lookup.
const MAX_SYMLINKS: usize = 40;
/// Each holds an fd for every layer that has it.
const MAX_KEPT_DIRECTORIES: usize = 4;

/// A stack of directories in overlay format, with the markers of [`Markers::of_this_daemon`].
#[derive(Clone)]
pub struct Stored {
    /// Top first.
    directories: Arc<[PathBuf]>,
    /// Keeps the store from removing them.
    _pin: Arc<dyn Any + Send + Sync>,
}

impl Stored {
    /// `directories` has the top one first. `pin` lives as long as any layer that lies on them.
    pub fn new(directories: Vec<PathBuf>, pin: Arc<dyn Any + Send + Sync>) -> Self {
        Self { directories: directories.into(), _pin: pin }
    }

    /// Top first.
    pub fn directories(&self) -> &[PathBuf] {
        &self.directories
    }

    /// The top layer's root, which gives the stack's root its attributes.
    pub(crate) fn open_top(&self) -> io::Result<Directory> {
        open(self.directories.first().ok_or_else(|| io::Error::other("there is no stored layer"))?)
    }

    /// Every layer's root, with levels that count from `first_level`.
    pub(crate) fn open_all(&self, first_level: usize) -> io::Result<Vec<LevelDir>> {
        let levels = self.directories.iter().zip(first_level..);
        levels.map(|(path, level)| Ok(LevelDir { level, directory: Rc::new(open(path)?) })).collect()
    }

    /// For several lookups in a row.
    pub fn resolver(&self) -> io::Result<Resolver> {
        let lookup = Lookup { markers: Markers::of_this_daemon(), workspace_level: self.directories.len() };
        Ok(Resolver { root: MergedDir::new(lookup, self.open_all(0)?), kept: RefCell::default() })
    }

    /// As `Resolver::resolve`.
    pub fn resolve(&self, path: &Path) -> io::Result<Option<(PathBuf, Meta)>> {
        self.resolver()?.resolve(path)
    }
}

/// Finds paths in a stack. It keeps the first directories that it opens, since opening one visits every layer.
pub struct Resolver {
    root: MergedDir,
    /// By their paths without symlinks.
    kept: RefCell<HashMap<PathBuf, MergedDir>>,
}

impl Resolver {
    /// What the stack shows at `path`, and its absolute path without symlinks. Symlinks are followed as
    /// if the stack were the root, so none leads out of it.
    pub fn resolve(&self, path: &Path) -> io::Result<Option<(PathBuf, Meta)>> {
        Ok(self.find(path)?.map(|(path, _, meta)| (path, meta)))
    }

    /// Opens the regular file that `resolve` finds. Anything else counts as absent.
    pub fn open_file(&self, path: &Path) -> io::Result<Option<File>> {
        let Some((path, parent, _)) = self.find(path)?.filter(|(.., meta)| meta.kind.is_file()) else {
            return Ok(None);
        };
        Ok(Some(parent.directory.open_file(path.file_name().unwrap_or_default())?.0))
    }

    /// The directory at `real`, which is `name` in `parent`.
    fn child(&self, parent: &MergedDir, name: &OsStr, real: &Path) -> io::Result<MergedDir> {
        let mut kept = self.kept.borrow_mut();
        let child = kept.get(real).cloned().map_or_else(|| parent.child(name), Ok)?;
        if kept.len() < MAX_KEPT_DIRECTORIES {
            kept.insert(real.into(), child.clone());
        }
        Ok(child)
    }

    /// Also gives the directory that holds the entry or, for a directory, that one itself.
    fn find(&self, path: &Path) -> io::Result<Option<(PathBuf, LevelDir, Meta)>> {
        let mut parents = vec![self.root.clone()];
        let mut real = PathBuf::from("/");
        let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            let parent = parents.last().expect("the root is never left");
            match name.as_bytes() {
                b"." => {}
                b"/" => {
                    parents.truncate(1);
                    real = "/".into();
                }
                b".." => {
                    if real.pop() {
                        parents.pop();
                    }
                }
                _ => match parent.entry(&name)? {
                    Some((holder, meta)) if meta.kind.is_symlink() => {
                        symlinks += 1;
                        if symlinks > MAX_SYMLINKS {
                            return Err(Errno::LOOP.into());
                        }
                        let target = holder.directory.read_link(&name)?;
                        pending.extend(Path::new(OsStr::from_bytes(&target)).iter().rev().map(Into::into));
                    }
                    Some((_, meta)) if meta.is_dir() => {
                        real.push(&name);
                        parents.push(self.child(parent, &name, &real)?);
                    }
                    Some((holder, meta)) if pending.is_empty() => {
                        return Ok(Some((real.join(name), holder.clone(), meta)));
                    }
                    _ => return Ok(None),
                },
            }
        }
        let Some(top) = parents.last().and_then(|directory| directory.dirs.first()) else { return Ok(None) };
        Ok(Some((real, top.clone(), top.directory.meta()?)))
    }
}

fn open(path: &Path) -> io::Result<Directory> {
    Directory::open(path, Need::Read).context(format_args!("open the stored layer {path:?}"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use rustix::fs::{CWD, FileType, Mode, mknodat};

    use super::*;

    #[test]
    fn a_lookup_honours_the_markers_and_never_leaves_the_stack() {
        let scratch = tempfile::tempdir().unwrap();
        let [top, bottom] = ["top", "bottom"].map(|name| scratch.path().join(name));
        for file in
            ["bottom/usr/bin/sh", "bottom/etc/passwd", "bottom/opt/old", "top/opt/new", "top/etc/group"]
        {
            let path = scratch.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, file).unwrap();
        }
        symlink("/usr/bin", bottom.join("bin")).unwrap();
        symlink("../../../../bin/sh", top.join("etc/shell")).unwrap();
        symlink("loop", top.join("loop")).unwrap();
        mknodat(CWD, top.join("etc/passwd"), FileType::CharacterDevice, Mode::empty(), 0).unwrap();
        Markers::of_this_daemon().make_opaque(File::open(top.join("opt")).unwrap()).unwrap();

        let stored = Stored::new(vec![top, bottom], Arc::new(())).resolver().unwrap();
        let read = |path: &str| Some(io::read_to_string(stored.open_file(path.as_ref()).unwrap()?).unwrap());
        assert_eq!(read("/etc/shell").unwrap(), "bottom/usr/bin/sh");
        assert_eq!(read("opt/new").unwrap(), "top/opt/new");
        for absent in ["/etc/passwd", "/opt/old", "/etc", "/etc/group/x"] {
            assert_eq!(read(absent), None, "{absent}");
        }
        assert_eq!(stored.resolve("/bin/..".as_ref()).unwrap().unwrap().0, Path::new("/usr"));
        assert!(stored.resolve("/loop".as_ref()).is_err());
    }
}
