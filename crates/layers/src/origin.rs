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
use crate::store::{LayerStore, LowerLayer};
use crate::stored::Stored;
use crate::workspace::DirectoryId;

pub const FILE_NAME: &str = "origin.json";

/// What is recorded when a layer is created. Its checkpoints and forks inherit it.
#[derive(Clone)]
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
    /// The lower layers that a fork began with, newest first. They stay even once it has merged its own.
    pub fork_layers: Vec<Arc<LowerLayer>>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    fork_layers: Vec<String>,
    /// The directories of the stored layers. With them, `inode` and `born` mean nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stored: Option<Vec<PathBuf>>,
}

impl LayerOrigin {
    pub(crate) fn git_index(&self) -> Option<IndexDigest> {
        *self.git_index.lock()
    }

    /// A copy for another session, which begins with these lower layers.
    pub(crate) fn fork(&self, fork_layers: Vec<Arc<LowerLayer>>) -> Self {
        Self { git_index: Arc::new(Mutex::new(self.git_index())), fork_layers, ..self.clone() }
    }

    /// Writes it to `path`, with the names of the lower layers, newest first.
    pub(crate) fn write(&self, path: &Path, lower_layers: &[Arc<LowerLayer>]) -> io::Result<()> {
        let Self { workspace, lower, covered, root, root_mtime, markers, .. } = self.clone();
        let git_index = self.git_index();
        let (inode, btime) = lower.host_dir().map_or((0, None), |host| (host.id().inode, host.id().btime));
        let names = |layers: &[Arc<LowerLayer>]| layers.iter().map(|layer| layer.name().into()).collect();
        let file = OriginFile {
            workspace,
            covered,
            inode,
            btime,
            root,
            root_mtime,
            markers,
            git_index,
            lower_layers: names(lower_layers),
            fork_layers: names(&self.fork_layers),
            stored: lower.stored().map(|stored| stored.directories().into()),
        };
        fs::write(path, serde_json::to_vec(&file)?)
    }

    /// Reads it from a layer's directory, with the lower layers. The caller must pin any stored layers.
    pub(crate) fn read(
        directory: &Path,
        layer_store: &Arc<LayerStore>,
    ) -> io::Result<(Self, Vec<Arc<LowerLayer>>)> {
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
            fork_layers,
            stored,
        } = serde_json::from_slice(&fs::read(directory.join(FILE_NAME))?)?;
        // The device is not stored, since a reboot or a remount may change it.
        let id = DirectoryId { device: None, inode, btime };
        let lower = match stored {
            Some(directories) => Lower::Stored(Stored::new(directories, Arc::new(()))),
            None => Lower::HostDir(HostDir::new(workspace.clone(), id)),
        };
        let load = |names: Vec<String>| -> io::Result<Vec<_>> {
            names.into_iter().map(|name| layer_store.load(name)).collect()
        };
        let lower_layers = load(lower_layers)?;
        let fork_layers = load(fork_layers)?;
        let git_index = Arc::new(Mutex::new(git_index));
        Ok((
            Self { workspace, lower, covered, root, root_mtime, markers, git_index, fork_layers },
            lower_layers,
        ))
    }
}
