//! What lies at the bottom of an overlay, under all of a session's layers.
//!
//! A layer opens and identifies it only through [`Lower`].

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::CWD;

use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::lookup::LevelDir;
use crate::stored::Stored;
use crate::workspace::{self, DirectoryId, LostWorkspace};

#[derive(Clone)]
pub enum Lower {
    HostDir(HostDir),
    Stored(Stored),
}

/// A live directory of the host. Others may change, remove or replace it at any time.
#[derive(Clone, Debug)]
pub struct HostDir {
    path: PathBuf,
    id: DirectoryId,
    /// Whether the layers are read without it.
    is_left_out: bool,
}

impl HostDir {
    pub fn new(path: PathBuf, id: DirectoryId) -> Self {
        Self { path, id, is_left_out: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn id(&self) -> DirectoryId {
        self.id
    }

    /// Refuses if the path no longer leads to this directory.
    pub fn open(&self, need: Need) -> Result<Directory, LayerError> {
        self.id.open(&self.path, need)
    }
}

impl Lower {
    /// Opens and identifies the directory that is at `path` now.
    pub fn open_host_dir(path: &Path) -> io::Result<(Self, Directory)> {
        let root = Directory::reopen(workspace::open_path(CWD, path)?, Need::Read)?;
        Ok((Self::HostDir(HostDir::new(path.into(), DirectoryId::of(&root)?)), root))
    }

    /// Opens its root, or that of its top layer, for reading. Refuses if it is lost.
    pub fn open(&self) -> Result<Directory, LayerError> {
        match self {
            Self::HostDir(directory) => directory.open(Need::Read),
            Self::Stored(stored) => Ok(stored.open_top()?),
        }
    }

    /// Its roots, top first, with levels that count from `first_level`. There are none if it is left out.
    pub fn open_levels(&self, first_level: usize) -> Result<Vec<LevelDir>, LayerError> {
        match self {
            Self::HostDir(HostDir { is_left_out: true, .. }) => Ok(Vec::new()),
            Self::HostDir(_) => Ok(vec![LevelDir { level: first_level, directory: Rc::new(self.open()?) }]),
            Self::Stored(stored) => Ok(stored.open_all(first_level)?),
        }
    }

    pub fn stored(&self) -> Option<&Stored> {
        match self {
            Self::HostDir(_) => None,
            Self::Stored(stored) => Some(stored),
        }
    }

    /// The directory that a commit writes to.
    pub fn host_dir(&self) -> Option<&HostDir> {
        match self {
            Self::HostDir(directory) => Some(directory),
            Self::Stored(_) => None,
        }
    }

    /// Why it cannot be used, if it has been removed or replaced.
    pub fn lost(&self) -> Option<LostWorkspace> {
        match self {
            Self::HostDir(HostDir { path, id, .. }) => id.lost_at(path),
            Self::Stored(_) => None,
        }
    }

    /// The same, marked so that a walk leaves it out.
    pub fn left_out(&self) -> Self {
        match self {
            Self::HostDir(directory) => Self::HostDir(HostDir { is_left_out: true, ..directory.clone() }),
            Self::Stored(_) => self.clone(),
        }
    }

    pub fn is_left_out(&self) -> bool {
        self.host_dir().is_some_and(|directory| directory.is_left_out)
    }

    /// The same once no overlay holds its filesystem, which may then come back with another device number.
    pub fn unmounted(&self) -> Self {
        match self {
            Self::HostDir(directory) => {
                let id = DirectoryId { device: None, ..directory.id };
                Self::HostDir(HostDir { id, ..directory.clone() })
            }
            Self::Stored(_) => self.clone(),
        }
    }

    /// Whether an overlay can have layers from the directory `store` above this. It refuses a lower layer
    /// that lies inside another on the same filesystem.
    pub fn allows_layers_from(&self, store: &Path) -> bool {
        let device = |path: &Path| rustix::fs::stat(path).map(|status| status.st_dev).ok();
        match self {
            Self::HostDir(HostDir { path, .. }) => !store.starts_with(path) || device(store) != device(path),
            Self::Stored(_) => true,
        }
    }
}
