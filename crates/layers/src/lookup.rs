//! Looks a directory up through a stack of layers, as the overlay does.
//!
//! The upper layer is level 0, the lower layers follow, newest first, and then any stored layers. The
//! workspace is the last level, which has no directory if there are stored layers.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::rc::Rc;

use crate::directory::{Directory, Need};
use crate::markers::Markers;

/// A directory in one layer, or in the workspace.
#[derive(Clone)]
pub struct LevelDir {
    pub level: usize,
    pub directory: Rc<Directory>,
}

/// The directories that the overlay merges into one.
#[derive(Default)]
pub struct Merged {
    /// Newest first.
    pub dirs: Vec<LevelDir>,
    /// The level whose opaque directory, whiteout or file hides all the levels below it.
    pub hiding_level: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Lookup {
    pub markers: Markers,
    pub workspace_level: usize,
}

impl Lookup {
    /// The directory `name` in the one that `parents` merge into. It follows no redirect.
    pub fn child(self, parents: &[LevelDir], name: &OsStr) -> io::Result<Merged> {
        let mut merged = Merged::default();
        for &LevelDir { level, ref directory } in parents {
            let child = directory.child(name, Need::Read)?;
            let in_layer = level < self.workspace_level;
            let hides_rest = match &child {
                Some(child) => in_layer && self.markers.is_opaque(child)?,
                None => in_layer && directory.stat(name)?.is_some(),
            };
            merged.dirs.extend(child.map(|child| LevelDir { level, directory: Rc::new(child) }));
            if hides_rest {
                merged.hiding_level = Some(level);
                break;
            }
        }
        Ok(merged)
    }

    /// The same for each name of a relative path in turn.
    pub fn path(self, roots: Vec<LevelDir>, path: &Path) -> io::Result<Merged> {
        path.iter().try_fold(Merged { dirs: roots, hiding_level: None }, |parent, name| {
            self.child(&parent.dirs, name)
        })
    }
}
