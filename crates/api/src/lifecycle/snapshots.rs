//! Snapshots, as the lifecycle API has them.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct CreateSnapshotRequest {
    /// Stands for the id. Of several snapshots with one name, it means the newest.
    #[schemars(length(min = 1, max = 256))]
    pub name: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    pub id: Uuid,
    /// The session or sandbox of which it was taken.
    pub sandbox_id: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub status: SnapshotStatus,
    pub created_at: Time,
    /// The image on which it builds. Without one, its sessions have the host's root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The overlays that it holds, apart from the image.
    pub paths: Vec<PathBuf>,
    /// The disk space that its layers take, whether or not others share them.
    pub size_bytes: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SnapshotStatus {
    pub state: SnapshotState,
}

/// A snapshot is listed only once it is on disk, so it has no other state.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub enum SnapshotState {
    Ready,
}
