//! The snapshots as requests see them. `session/snapshot.rs` takes one.

use std::sync::Arc;

use execd_images::{Image, Reference, check_snapshot_name};
use tokio::task::spawn_blocking;

use super::Sessions;
use crate::error::Error;
use crate::session::Session;

impl Sessions {
    /// Keeps a checkpoint of `session`, or else its present state. It goes on if the caller leaves.
    pub async fn take_snapshot(
        &self,
        session: &Session,
        name: Option<String>,
        checkpoint: Option<String>,
    ) -> Result<Arc<Image>, Error> {
        name.as_deref().map_or(Ok(()), check_snapshot_name).map_err(Error::Invalid)?;
        session.check_overlay()?;
        let explain = |cause| Error::NotSupported(format!("snapshots are unavailable: {cause}"));
        self.capabilities().persist.clone().map_err(explain)?;
        let own = session.clone();
        session.run_operation("snapshot", async move { own.take_snapshot(name, checkpoint).await }).await
    }

    /// Newest first.
    pub fn snapshots(&self) -> Vec<Arc<Image>> {
        self.shared.store().map(|store| store.images.snapshots()).unwrap_or_default()
    }

    pub fn find_snapshot(&self, id_or_name: &str) -> Result<Arc<Image>, Error> {
        let found = self.shared.store().and_then(|store| store.images.find_snapshot(id_or_name));
        found.ok_or_else(|| Error::NoSnapshot(id_or_name.into()))
    }

    /// What a create's `snapshot_id` means: also a snapshot that was pulled, by its reference.
    pub(super) fn snapshot_to_start(&self, named: &str) -> Option<Arc<Image>> {
        self.find_snapshot(named).ok().or_else(|| {
            let reference: Reference = self.images().allowed(named).ok()?;
            self.shared
                .store()?
                .images
                .find(&reference.to_string())
                .filter(|image| image.snapshot().is_some())
        })
    }

    /// Sessions that began from it go on.
    pub async fn delete_snapshot(&self, id_or_name: &str) -> Result<(), Error> {
        let listed =
            self.find_snapshot(id_or_name).ok().and_then(|image| Some(image.snapshot()?.description.id));
        // One that is damaged is not listed, but the log gives its id.
        let id = listed.or_else(|| id_or_name.parse().ok());
        let missing = || Error::NoSnapshot(id_or_name.into());
        let (store, id) = self.shared.store().zip(id).ok_or_else(missing)?;
        if !spawn_blocking(move || store.images.remove_snapshot(id)).await?? {
            return Err(missing());
        }
        self.release_pooled_images().await;
        Ok(())
    }
}
