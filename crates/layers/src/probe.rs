//! Says what has become of single paths in a top layer, for following it as it changes.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fd::fd_path;

use crate::directory::{Directory, Need};
use crate::export::EntryKind;
use crate::layer::{Layer, LayerError};
use crate::tree::{self, Found, Order};

/// Follows the top that the layer had when this was made, wherever that is moved to.
pub struct Probe {
    layer: Layer,
    top: Directory,
}

impl Layer {
    pub fn probe(&self) -> io::Result<Probe> {
        Ok(Probe { top: self.open_level(0)?, layer: self.clone() })
    }
}

impl Probe {
    /// A name for the top's root, good while this lives.
    pub fn root(&self) -> PathBuf {
        fd_path(&self.top).join(".")
    }

    /// What the top holds at `path`. A deletion counts as nothing.
    pub fn find(&self, path: &Path) -> Option<EntryKind> {
        let (parent, name) = split(&self.top, path)?;
        parent.stat(&name).ok()?.filter(|meta| !meta.is_whiteout()).as_ref().map(Into::into)
    }

    /// Whether the top's directory at `path` has taken the place of whatever lay there.
    pub fn replaces(&self, path: &Path) -> io::Result<bool> {
        let Some(directory) = self.top.child(path, Need::Read)? else { return Ok(false) };
        let markers = self.layer.origin.markers;
        Ok(markers.is_opaque(&directory)? || markers.redirect(&directory)?.is_some())
    }

    /// Whether the frozen layers or the workspace show anything at `path`, as far as the top lets them.
    pub fn lies_beneath(&self, path: &Path) -> Result<bool, LayerError> {
        let levels = self.layer.frozen.len() + 1;
        for level in 0..=levels {
            let mut here = match level {
                0 => self.top.existing_child(".".as_ref(), Need::Read)?,
                _ if level == levels => self.layer.open_workspace(Need::Read)?,
                _ => self.layer.open_level(level)?,
            };
            let (mut names, mut is_last) = (path.iter().peekable(), false);
            while let Some(name) = names.next() {
                match (here.stat(name)?, here.child(name, Need::Read)?) {
                    (None, _) => break,
                    (Some(meta), _) if names.peek().is_none() && level > 0 => return Ok(!meta.is_whiteout()),
                    (_, Some(child)) => {
                        is_last |= self.layer.origin.markers.is_opaque(&child)?;
                        here = child;
                    }
                    (_, None) => {
                        is_last |= names.peek().is_some();
                        break;
                    }
                }
            }
            if is_last {
                break;
            }
        }
        Ok(false)
    }

    /// Gives `take` each path below the directory at `path`. A directory comes before it is read.
    pub fn list(&self, path: &Path, mut take: impl FnMut(PathBuf, EntryKind)) -> io::Result<()> {
        let Some(directory) = self.top.child(Path::new(".").join(path), Need::Read)? else { return Ok(()) };
        for (name, _) in directory.entries()? {
            tree::descend(&directory, &name, Need::Read, |moment, found: Found| {
                if moment == Order::Pre {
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
