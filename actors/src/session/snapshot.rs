//! Makes a snapshot of a checkpoint, of a live session, or of the layers that an ended one has left.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use execd_conf::WorkspaceMode;
use execd_images::{Description, Image, NewSnapshot, OverlayFacts};
use execd_layers::{Layer, LayerError, LayerSnapshot, LowerLayer, SnapshotSpace};
use execd_shell::{PortableState, SavedState};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::admission::Work;
use super::{Purpose, Session, Status};
use crate::error::Error;
use crate::pool::{Checkpoint, ImagePlan};
use crate::spec::{MountSpec, SessionSpec};
use crate::store::Store;

/// An overlay that would have more lower layers than this is copied into one.
const MAX_SHARED_LAYERS: usize = 16;

impl Session {
    pub(crate) async fn take_snapshot(
        &self,
        name: Option<String>,
        checkpoint: Option<String>,
    ) -> Result<Arc<Image>, Error> {
        let spec = self.spec();
        let is_on_host_root =
            |mount: &MountSpec| mount.mode == WorkspaceMode::Overlay && mount.path == Path::new("/");
        if spec.image.is_none() && spec.mounts.iter().any(is_on_host_root) {
            let cause =
                "a snapshot of an overlay on `/` would copy the whole host; use an image, or its diff";
            return Err(Error::Invalid(cause.into()));
        }
        self.store()?.images.check_snapshot_count()?;
        self.0.shared.check_room()?;
        let checkpoint = match checkpoint {
            Some(id) => self.find_checkpoint(&id).await?,
            None if self.summary().status == Status::Active => self.capture(Purpose::Snapshot).await?,
            None => self.capture_ended().await?,
        };
        let on_host = checkpoint.layer_snapshots.iter().zip(0..).filter(|(_, index)| !spec.is_stored(*index));
        let workspaces =
            on_host.filter_map(|(layers, _)| Some(layers.as_ref()?.mount_path().into())).collect();
        // Half of another session's commit must not get into the copy.
        let _no_commit = self.0.shared.commits.lock(workspaces).await;
        let session = self.clone();
        let image = spawn_blocking(move || session.store_snapshot(name, &checkpoint)).await??;
        tracing::info!(id = %self.id(), "a snapshot was taken");
        Ok(image)
    }

    /// The bytes that all stored layers may still grow by.
    fn room_left(&self) -> u64 {
        let shared = &self.0.shared;
        let used = shared.lower_bytes() + shared.registry.stored_bytes();
        shared.settings.get().upper_total_max_bytes.ceiling().saturating_sub(used)
    }

    /// This blocks.
    pub(super) fn copy_for_snapshot(&self, layer: &Layer) -> Result<LayerSnapshot, Error> {
        let protected = self.0.shared.host.protected(&layer.origin.workspace);
        let space = SnapshotSpace { layer_store: &self.store()?.layer_store, room: self.room_left() };
        layer.snapshot_by_copy(&protected, space).map_err(explain_total)
    }

    /// The layers of a session whose sandbox and shell are gone. A commit may still change its upper
    /// layers, so they are copied.
    async fn capture_ended(&self) -> Result<Arc<Checkpoint>, Error> {
        let admission = self.exclude(Work::Exclusive).await?;
        let mut layers = vec![None; self.spec().mounts.len()];
        for index in self.overlays(None)? {
            if !self.spec().mounts[index].persist {
                return Err(self.has_ended());
            }
            layers[index] = Some(admission.layer(index)?);
        }
        let session = self.clone();
        spawn_blocking(move || {
            let _admission = admission;
            let store = session.store()?;
            let capture = |layer: Layer| match layer.snapshot_if_unchanged(&store.layer_store)? {
                Some(unchanged) => Ok(unchanged),
                None => session.copy_for_snapshot(&layer),
            };
            let layer_snapshots = layers
                .into_iter()
                .map(|layer| layer.map(capture).transpose())
                .collect::<Result<_, Error>>()?;
            Ok(Arc::new(Checkpoint {
                id: Uuid::new_v4(),
                created_at: SystemTime::now(),
                layer_snapshots,
                saved_state: None,
            }))
        })
        .await?
    }

    /// This blocks.
    fn store_snapshot(&self, name: Option<String>, checkpoint: &Checkpoint) -> Result<Arc<Image>, Error> {
        let spec = self.spec();
        let parent = spec.source().map(|source| source.stored().cloned());
        let missing =
            || LayerError::Refused("the session's image or snapshot is missing from the store".into());
        let parent = parent.map(|stored| stored.ok_or_else(missing)).transpose()?;
        let mut root = Vec::new();
        let mut facts = Vec::new();
        let mut overlays = Vec::new();
        for (index, layers) in checkpoint.layer_snapshots.iter().enumerate() {
            let Some(layers) = layers else { continue };
            if spec.root_index() == Some(index) {
                root.clone_from(&layers.lower_layers);
                continue;
            }
            let mount = &spec.mounts[index];
            let earlier = parent.as_deref().filter(|_| mount.is_from_snapshot).and_then(Image::snapshot);
            overlays.push(
                self.whole_overlay(layers, earlier.and_then(|earlier| earlier.layers_at(&mount.path)))?,
            );
            facts.push(OverlayFacts { path: layers.mount_path().into(), map_owner: mount.map_owner });
        }

        let PortableState { exported, statements } =
            checkpoint.saved_state.as_ref().map(SavedState::to_portable).unwrap_or_default();
        let given = spec.env.variables.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
        let user = parent.as_ref().filter(|_| spec.image.is_some()).zip(spec.uid);
        let user = user.map(|(image, uid)| user_of(&*self.store()?, spec, image, &root, uid)).transpose()?;
        // A copy of a host's directory already lacks them.
        let hide = spec.hide.iter().filter(|path| parent.is_some() && path.parent().is_some());
        let description = Description {
            id: Uuid::new_v4(),
            name,
            session_id: self.id(),
            created_at: SystemTime::now(),
            image: spec.image.as_ref().map(|image| image.uri.clone()),
            overlays: facts,
            hide: hide.map(|path| path.components().collect()).collect(),
        };
        let variables = given.chain(exported).collect();
        let room = self.room_left();
        let new =
            NewSnapshot { description, parent, root, overlays, variables, user, shell: statements, room };
        Ok(self.store()?.images.add_snapshot(new)?)
    }

    /// Layers that hold all of an overlay. `beneath` are those of the snapshot on which it lies. This blocks.
    fn whole_overlay(
        &self,
        layers: &LayerSnapshot,
        beneath: Option<&[Arc<LowerLayer>]>,
    ) -> Result<Vec<Arc<LowerLayer>>, Error> {
        if let Some(beneath) =
            beneath.filter(|beneath| beneath.len() + layers.lower_layers.len() <= MAX_SHARED_LAYERS)
        {
            return Ok([&layers.lower_layers[..], beneath].concat());
        }
        let protected = self.0.shared.host.protected(layers.mount_path());
        let space = SnapshotSpace { layer_store: &self.store()?.layer_store, room: self.room_left() };
        Ok(vec![layers.copy_whole(&protected, space).map_err(explain_total)?])
    }
}

/// The `USER` that gives new sessions the ids which this one got for its `uid`. `root` are its own layers.
fn user_of(
    store: &Store,
    spec: &SessionSpec,
    image: &Arc<Image>,
    root: &[Arc<LowerLayer>],
    uid: u32,
) -> Result<String, Error> {
    let own_layers: Vec<_> = root.iter().map(|layer| layer.files()).collect();
    let (_, user) = ImagePlan::new(store, spec, image, &own_layers)?;
    // A group in `USER` would cost an account its other groups, and without one an unknown uid gets group 0.
    let needs_group = spec.gid.is_some() || !user.has_account;
    Ok(if needs_group { format!("{uid}:{}", user.gid) } else { uid.to_string() })
}

fn explain_total(error: LayerError) -> Error {
    match error {
        LayerError::OverQuota => Error::TooMany(
            "the snapshot's copy would take the stored layers past upper_total_max_bytes".into(),
        ),
        other => other.into(),
    }
}
