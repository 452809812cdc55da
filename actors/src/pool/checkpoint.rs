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
    pub(crate) layer_snapshots: Vec<Option<LayerSnapshot>>,
    /// Absent if the shell had not run anything.
    pub(crate) saved_state: Option<SavedState>,
}

impl Checkpoint {
    pub(crate) fn layer_snapshot(&self, overlay: usize) -> &LayerSnapshot {
        self.layer_snapshots[overlay].as_ref().expect("each overlay is in the checkpoint")
    }

    pub(crate) fn lower_layers(&self) -> impl Iterator<Item = &Arc<LowerLayer>> {
        self.layer_snapshots.iter().flatten().flat_map(|layers| &layers.lower_layers)
    }
}
