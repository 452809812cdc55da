//! Looks at single paths in an upper layer while the session writes to it, for a watch of its changes.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_sys::fd::fd_path;
use execd_sys::fs::Order;

use crate::directory::{Directory, Need};
use crate::entry_kind::EntryKind;
use crate::error::LayerError;
use crate::layer::Layer;
use crate::lookup::LevelDir;
use crate::tree::{self, Found};

/// Holds the upper layer open, so it stays with that one when a checkpoint moves it to the store.
pub struct UpperInspector {
    layer: Layer,
    upper: Directory,
}

impl Layer {
    pub fn inspector(&self) -> io::Result<UpperInspector> {
        Ok(UpperInspector { upper: self.open_level(0)?, layer: self.clone() })
    }
}

impl UpperInspector {
    /// A path to the upper layer's root, valid until this is dropped.
    pub fn root(&self) -> PathBuf {
        fd_path(&self.upper).join(".")
    }

    /// What the upper layer holds at `path`. A deletion counts as nothing.
    pub fn find(&self, path: &Path) -> Option<EntryKind> {
        let (parent, name) = split(&self.upper, path)?;
        parent.stat(&name).ok()?.filter(|meta| !meta.is_whiteout()).as_ref().map(Into::into)
    }

    /// Whether the upper layer's directory at `path` has taken the place of whatever lay there.
    pub fn replaces(&self, path: &Path) -> io::Result<bool> {
        let Some(directory) = self.upper.child(path, Need::Read)? else { return Ok(false) };
        let markers = self.layer.origin.markers;
        Ok(markers.is_opaque(&directory)? || markers.redirect(&directory)?.is_some())
    }

    /// Whether the lower layers or the workspace show anything at `path` that no opaque directory
    /// of the upper layer hides.
    pub fn exists_below_upper(&self, path: &Path) -> Result<bool, LayerError> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(false) };
        let lookup = self.layer.lookup();
        let directory = Rc::new(self.upper.existing_child(".".as_ref(), Need::Read)?);
        let mut roots = vec![LevelDir { level: 0, directory }];
        for level in 1..self.layer.bottom_level() {
            roots.push(LevelDir { level, directory: Rc::new(self.layer.open_level(level)?) });
        }
        // Without its workspace, the lower layers can still answer.
        roots.extend(self.layer.origin.lower.open_levels(self.layer.bottom_level()).unwrap_or_default());

        for LevelDir { level, directory } in lookup.path(roots, parent)?.dirs {
            if level > 0 {
                if let Some(meta) = directory.stat(name)? {
                    return Ok(!meta.is_whiteout());
                }
            } else if let Some(child) = directory.child(name, Need::Read)?
                && lookup.markers.is_opaque(&child)?
            {
                break;
            }
        }
        Ok(false)
    }

    /// Gives `take` each path below the directory at `path`. A directory comes before it is read.
    pub fn list(&self, path: &Path, mut take: impl FnMut(PathBuf, EntryKind)) -> io::Result<()> {
        let Some(directory) = self.upper.child(Path::new(".").join(path), Need::Read)? else { return Ok(()) };
        for (name, _) in directory.entries()? {
            tree::descend(&directory, &name, |order, found: Found| {
                if order == Order::Pre {
                    take(path.join(found.path), found.meta.into());
                }
                io::Result::Ok(true)
            })?;
        }
        Ok(())
    }
}

fn split(root: &Directory, path: &Path) -> Option<(Directory, OsString)> {
    let parent = root.child(Path::new(".").join(path.parent()?), Need::Read).ok()??;
    Some((parent, path.file_name()?.into()))
}
