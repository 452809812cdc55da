//! The directories that an overlay is mounted from.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The two directories in a layer's directory: the overlay's `upperdir` and its `workdir`.
pub const UPPER: &str = "upper";
pub const WORK: &str = "work";

/// Where an overlay keeps its changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Upper {
    Memory {
        max_bytes: u64,
    },
    /// A host directory that holds `upper` and `work`.
    Disk(PathBuf),
}

/// What an overlay has above its workspace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers {
    pub upper: Upper,
    /// Newest first.
    pub lower_layers: Vec<PathBuf>,
    /// The stored layers that lie under those in place of the workspace, top first.
    pub stored: Option<Vec<PathBuf>>,
}
