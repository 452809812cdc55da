//! What a layer was made over, and `origin.json`, which stores that.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use execd_sys::fs::Time;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::git_index::IndexDigest;
use crate::lower::{HostDir, Lower};
use crate::markers::Markers;
use crate::workspace::DirectoryId;

pub const FILE_NAME: &str = "origin.json";

/// What is recorded when a layer is created. Its checkpoints and forks inherit it.
#[derive(Clone, Debug)]
pub struct LayerOrigin {
    /// The path at which the overlay is mounted.
    pub workspace: PathBuf,
    pub(crate) lower: Lower,
    /// Paths in the workspace that a mount or a mask hid from the session.
    pub(crate) covered: Vec<PathBuf>,
    /// The attributes and mtime that the layer's root began with, to tell whether the session changed them.
    pub(crate) root: Attributes,
    pub(crate) root_mtime: Time,
    pub(crate) markers: Markers,
    /// What the index of a repository at the workspace's root staged. It is forgotten once the session
    /// may have seen a later one, so a fork has its own: see `Layer::check_git_index`.
    pub(crate) git_index: Arc<Mutex<Option<IndexDigest>>>,
}

/// The content of `origin.json`. Its names and their order are part of the state directory's format.
#[derive(Serialize, Deserialize)]
struct OriginFile {
    workspace: PathBuf,
    covered: Vec<PathBuf>,
    inode: u64,
    #[serde(rename = "born")]
    btime: Option<Time>,
    root: Attributes,
    #[serde(rename = "root_modified")]
    root_mtime: Time,
    markers: Markers,
    #[serde(default)]
    git_index: Option<IndexDigest>,
    #[serde(rename = "frozen")]
    lower_layers: Vec<String>,
}

impl LayerOrigin {
    pub(crate) fn git_index(&self) -> Option<IndexDigest> {
        *self.git_index.lock()
    }

    /// A copy for another session.
    pub(crate) fn fork(&self) -> Self {
        Self { git_index: Arc::new(Mutex::new(self.git_index())), ..self.clone() }
    }

    /// Writes it to `path`, with the names of the lower layers, newest first.
    pub(crate) fn write(&self, path: &Path, lower_layers: Vec<String>) -> io::Result<()> {
        let Self { workspace, lower, covered, root, root_mtime, markers, .. } = self.clone();
        let git_index = self.git_index();
        let DirectoryId { inode, btime, .. } = lower.host_dir().id();
        let file = OriginFile {
            workspace,
            covered,
            inode,
            btime,
            root,
            root_mtime,
            markers,
            git_index,
            lower_layers,
        };
        fs::write(path, serde_json::to_vec(&file)?)
    }

    /// Reads it from a layer's directory, with the names of the lower layers.
    pub(crate) fn read(directory: &Path) -> io::Result<(Self, Vec<String>)> {
        let OriginFile {
            workspace,
            covered,
            inode,
            btime,
            root,
            root_mtime,
            markers,
            git_index,
            lower_layers,
        } = serde_json::from_slice(&fs::read(directory.join(FILE_NAME))?)?;
        // The device is not stored, since a reboot or a remount may change it.
        let id = DirectoryId { device: None, inode, btime };
        let lower = Lower::HostDir(HostDir::new(workspace.clone(), id));
        let git_index = Arc::new(Mutex::new(git_index));
        Ok((Self { workspace, lower, covered, root, root_mtime, markers, git_index }, lower_layers))
    }
}
