//! What a snapshot adds to the spec of a session that starts from it.

use std::path::Path;
use std::sync::Arc;

use execd_conf::WorkspaceMode;
use execd_images::{Image, OverlayFacts};

use super::{MountSpec, SessionImage, SessionSpec};

impl SessionImage {
    /// The root that a snapshot gives, under the name of the image on which it builds.
    pub(super) fn of_snapshot(snapshot: &Arc<Image>) -> Option<Self> {
        Some(Self::resolved(snapshot.snapshot()?.description.image.clone()?, snapshot.clone()))
    }
}

impl SessionSpec {
    /// The snapshot or image from which it starts.
    pub(crate) fn source(&self) -> Option<&SessionImage> {
        self.snapshot.as_ref().or(self.image.as_ref())
    }

    pub fn snapshot_id(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| snapshot.uri.as_str())
    }

    /// Whether the mount at `index` lies on stored layers, and not on a directory of the host.
    pub fn is_stored(&self, index: usize) -> bool {
        self.mounts[index].is_from_snapshot || self.root_index() == Some(index)
    }

    /// Adds the overlays of `image`, if it is a snapshot. A mount that is at the same path already stays.
    pub(crate) fn start_from(&mut self, image: &Arc<Image>) {
        let Some(description) = image.snapshot().map(|snapshot| &snapshot.description) else { return };
        self.snapshot = Some(SessionImage::resolved(description.id.to_string(), image.clone()));
        self.hide.extend(description.hide.iter().cloned());
        self.hide.sort();
        self.hide.dedup();
        for OverlayFacts { path, map_owner } in description.overlays.iter().cloned() {
            if self.mounts.iter().all(|mount| mount.path != path) {
                // The first mount is the workspace, so the image stays last.
                let before = self.mounts.iter().position(|mount| mount.path == Path::new("/"));
                let mode = WorkspaceMode::Overlay;
                let mount = MountSpec { path, mode, persist: true, map_owner, is_from_snapshot: true };
                self.mounts.insert(before.unwrap_or(self.mounts.len()), mount);
            }
        }
    }

    /// The same for a request that names the snapshot as `snapshot_id`. Its mounts at the snapshot's paths
    /// are the snapshot's overlays, to which they give a cap or a retention.
    pub(super) fn start_from_named(&mut self, image: &Arc<Image>) -> Result<(), String> {
        let description = &image.snapshot().expect("only a snapshot is found as one").description;
        for OverlayFacts { path, map_owner } in &description.overlays {
            let Some(mount) = self.mounts.iter_mut().find(|mount| mount.path == *path) else { continue };
            if mount.mode != WorkspaceMode::Overlay {
                return Err(format!(
                    "workspace path {path:?} is in the snapshot, so it takes mode \"overlay\""
                ));
            }
            mount.is_from_snapshot = true;
            mount.map_owner |= map_owner;
        }
        // With an image, these are its `ENV`.
        if !image.has_root() {
            let entries = image.config().env.iter().filter(|entry| !entry.contains('\0'));
            let pairs =
                entries.filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty());
            self.env.variables.extend(pairs.map(|(name, value)| (name.into(), value.into())));
        }
        self.start_from(image);
        Ok(())
    }
}
