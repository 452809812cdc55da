//! Taking a snapshot of a session.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;

/// An unknown field is refused, because a misspelt `checkpoint_id` would keep the wrong state.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct SnapshotRequest {
    /// Stands for the id. Of several snapshots with one name, it means the newest.
    #[schemars(length(min = 1, max = 256))]
    pub name: Option<String>,
    /// By default the present state.
    pub checkpoint_id: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SessionSnapshot {
    pub snapshot_id: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub session_id: Uuid,
    pub created_at: Time,
    /// The image on which it builds. Without one, its sessions have the host's root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The overlays that it holds, apart from the image.
    pub paths: Vec<PathBuf>,
    /// The disk space that its layers take, whether or not others share them.
    pub size_bytes: u64,
}
