//! The files and shell state that a fork starts from.

use std::sync::Arc;
use std::time::SystemTime;

use execd_layers::{LayerSnapshot, LowerLayer};
use execd_shell::SavedState;
use uuid::Uuid;

pub struct Checkpoint {
    pub id: Uuid,
    pub created_at: SystemTime,
    /// For each workspace, its `LayerSnapshot` if it is an overlay.
    pub(crate) images: Vec<Option<LayerSnapshot>>,
    /// Absent if the shell had not run anything.
    pub(crate) snapshot: Option<SavedState>,
}

impl Checkpoint {
    pub(crate) fn frozen(&self) -> impl Iterator<Item = &Arc<LowerLayer>> {
        self.images.iter().flatten().flat_map(|layers| &layers.frozen)
    }
}
