//! What a snapshot decides about a session beyond its root: its other overlays and its shell's state.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use execd_images::Image;
use execd_layers::Stored;
use execd_shell::{Launcher, SavedState};

use crate::error::Error;
use crate::spec::SessionSpec;
use crate::store::Store;

/// The part of a `SessionPlan` that comes from the snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotPlan {
    /// Only its image's id, so that a plan which the pool remembers keeps nothing in the store.
    id: String,
    /// For each workspace, the stored directories under it, if it is one of the snapshot's overlays.
    directories: Vec<Option<Vec<PathBuf>>>,
    /// The names of the session's own variables, which come over the snapshot's.
    given: Vec<String>,
}

impl SnapshotPlan {
    pub fn of(spec: &SessionSpec) -> io::Result<Option<Self>> {
        let Some(source) = &spec.snapshot else { return Ok(None) };
        let image = source.stored().ok_or_else(|| io::Error::other("the session's snapshot is missing"))?;
        let directories = spec.mounts.iter().map(|mount| {
            image.snapshot().filter(|_| mount.is_from_snapshot)?.directories_at(&mount.path).map(Into::into)
        });
        // Without an image, the snapshot's own `ENV` is among the session's variables.
        let own: HashSet<_> = image.config().env.iter().filter_map(|entry| entry.split_once('=')).collect();
        let given =
            spec.env.variables.iter().filter(|(name, value)| !own.contains(&(name.as_str(), value.as_str())));
        let given = given.map(|(name, _)| name.clone()).collect();
        Ok(Some(Self { id: image.id().into(), directories: directories.collect(), given }))
    }

    fn image(&self, store: &Store) -> io::Result<Arc<Image>> {
        store.images.get(&self.id).ok_or_else(|| io::Error::other("the snapshot has been removed"))
    }

    /// Top first.
    pub fn directories(&self, index: usize) -> Option<&[PathBuf]> {
        self.directories[index].as_deref()
    }

    /// What the overlay at `index` lies on, if it is one of the snapshot's.
    pub fn layers(&self, store: &Store, index: usize) -> io::Result<Option<Stored>> {
        let Some(directories) = self.directories(index) else { return Ok(None) };
        let image = self.image(store)?;
        Ok(Some(Stored::new(directories.into(), image)))
    }

    /// This blocks.
    pub fn saved_state(&self, store: &Store, launcher: &Launcher) -> Result<Option<SavedState>, Error> {
        let mut statements = self.image(store)?.shell_state()?;
        statements.retain(|(name, _)| name.as_ref().is_none_or(|name| !self.given.contains(name)));
        Ok(launcher.restore(&statements))
    }
}
