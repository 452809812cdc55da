//! What a layer was made over, and `origin.json`, which stores that.

use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_sys::fs::Time;
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::git_index::IndexDigest;
use crate::lower::{HostDir, Lower};
use crate::markers::Markers;
use crate::workspace::DirectoryId;

const FILE_NAME: &str = "origin.json";

/// The facts that are fixed when a layer is created. Its checkpoints and forks share them.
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
    /// What the index of a repository at the workspace's root staged.
    pub(crate) git_index: Option<IndexDigest>,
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
    /// Writes it into a layer's directory, with the names of the lower layers, newest first.
    pub(crate) fn write(&self, directory: &Path, lower_layers: Vec<String>) -> io::Result<()> {
        let Self { workspace, lower, covered, root, root_mtime, markers, git_index } = self.clone();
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
        fs::write(directory.join(FILE_NAME), serde_json::to_vec(&file)?)
    }

    /// Reads what `write` wrote.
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
        Ok((Self { workspace, lower, covered, root, root_mtime, markers, git_index }, lower_layers))
    }
}
