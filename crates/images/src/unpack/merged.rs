//! One directory of a stack of layers, as an overlay would show it.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_layers::{Directory, Markers, Need};
use execd_sys::fs::Meta;

/// The directories that merge here, top first, each with the level of its layer.
#[derive(Clone)]
pub struct Merged {
    markers: Markers,
    directories: Vec<(usize, Rc<Directory>)>,
}

/// What the topmost layer that has a name holds there. It may be a whiteout.
pub struct Found {
    pub level: usize,
    pub parent: Rc<Directory>,
    pub meta: Meta,
}

impl Merged {
    /// The root of these layers, top first.
    pub fn open(layers: &[PathBuf], markers: Markers) -> io::Result<Self> {
        let open =
            |(level, path): (usize, &PathBuf)| Ok((level, Rc::new(Directory::open(path, Need::Read)?)));
        Ok(Self { markers, directories: layers.iter().enumerate().map(open).collect::<io::Result<_>>()? })
    }

    /// Leaves out all layers but the top one.
    pub fn drop_lowers(&mut self) {
        self.directories.truncate(1);
    }

    pub fn top(&self) -> Option<&Directory> {
        self.directories.first().map(|(_, directory)| &**directory)
    }

    pub fn find(&self, name: &OsStr) -> io::Result<Option<Found>> {
        for (level, parent) in &self.directories {
            if let Some(meta) = parent.stat(name)? {
                return Ok(Some(Found { level: *level, parent: parent.clone(), meta }));
            }
        }
        Ok(None)
    }

    /// It has no directories if none shows under that name.
    pub fn child(&self, name: &OsStr) -> io::Result<Self> {
        let mut directories = Vec::new();
        for (level, parent) in &self.directories {
            if parent.stat(name)?.is_none() {
                continue;
            }
            let Some(child) = parent.child(name, Need::Read)? else { break };
            let is_opaque = self.markers.is_opaque(&child)?;
            directories.push((*level, Rc::new(child)));
            if is_opaque {
                break;
            }
        }
        Ok(Self { markers: self.markers, directories })
    }

    /// Follows no symlink.
    pub fn descend(&self, path: &Path) -> io::Result<Self> {
        path.iter().try_fold(self.clone(), |merged, name| merged.child(name))
    }

    /// What shows at `path`, whose parents are no symlinks.
    pub fn find_path(&self, path: &Path) -> io::Result<Option<Found>> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        self.descend(parent)?.find(name)
    }
}
