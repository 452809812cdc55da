//! Snapshots: images that were made of sessions, here or by another daemon.
//!
//! One that was made here has its image's layers, and lower layers of its session on top, which it shares
//! with that. One that was pulled or loaded has only ordinary layers, and its config says which is which.

mod description;
mod export;
mod take;

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use execd_layers::{Directory, LayerStore, LowerLayer, Need};
use execd_sys::IoContext;
use parking_lot::Mutex;
use uuid::Uuid;

pub use self::description::{Description, OverlayFacts, Statement, check_snapshot_name};
pub(crate) use self::description::{Exported, OwnRecord};
pub use self::take::NewSnapshot;
use super::Store;
use super::files::{SNAPSHOTS, write_durably};
use super::image::{Image, Record, stack};
use super::layer::Blob;
use crate::error::{ImageError, invalid};

const MAX_SNAPSHOTS: usize = 16384;

/// What a snapshot has beyond an image.
pub struct Snapshot {
    pub description: Description,
    /// How many of the image's layers belong to its root. The others hold its overlays.
    root_layers: usize,
    /// What each snapshot on the way from the image added to the root, oldest first.
    generations: Vec<Arc<OwnLayer>>,
    /// In the order of the description.
    overlays: Vec<Overlay>,
    /// The variables that were set or unset since the image.
    variables: BTreeMap<String, Option<String>>,
    user: Option<String>,
}

struct Overlay {
    /// Top first.
    directories: Vec<PathBuf>,
    /// Empty if it was pulled or loaded.
    own: OwnLayer,
}

/// Lower layers that become one layer when the snapshot is saved or pushed.
#[derive(Default)]
struct OwnLayer {
    /// Newest first.
    lowers: Vec<Arc<LowerLayer>>,
    /// It lasts as long as a push or a save needs it, since it would take the room of pulled images.
    blob: Mutex<Weak<Blob>>,
}

impl OwnLayer {
    fn new(lowers: Vec<Arc<LowerLayer>>) -> Self {
        Self { lowers, blob: Mutex::default() }
    }

    fn directories(&self) -> Vec<PathBuf> {
        self.lowers.iter().map(|lower| lower.files()).collect()
    }
}

impl Snapshot {
    fn overlay(&self, path: &Path) -> Option<&Overlay> {
        self.description
            .overlays
            .iter()
            .position(|facts| facts.path == path)
            .map(|index| &self.overlays[index])
    }

    /// The lower directories of an overlay that shows `path` as it was, top first.
    pub fn directories_at(&self, path: &Path) -> Option<&[PathBuf]> {
        self.overlay(path).map(|overlay| overlay.directories.as_slice())
    }

    /// The same as layers that another snapshot can share, if it was made here.
    pub fn layers_at(&self, path: &Path) -> Option<&[Arc<LowerLayer>]> {
        self.overlay(path).map(|overlay| overlay.own.lowers.as_slice()).filter(|lowers| !lowers.is_empty())
    }

    /// The size of the layers that its sessions made, whether or not others share them.
    pub(super) fn own_bytes(&self) -> u64 {
        let own =
            self.generations.iter().map(|own| &**own).chain(self.overlays.iter().map(|overlay| &overlay.own));
        own.flat_map(|own| &own.lowers).map(|lower| lower.bytes()).sum()
    }
}

impl Image {
    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    /// Whether it can be a session's `/`. A snapshot of a session on the host's root cannot.
    pub fn has_root(&self) -> bool {
        self.snapshot().is_none_or(|snapshot| snapshot.description.image.is_some())
    }

    /// The state of a snapshot's shell. It may be large, so it is read only when needed.
    pub fn shell_state(&self) -> Result<Vec<Statement>, ImageError> {
        let Record { config, snapshot, .. } =
            Record::read(self.record.path()).context("read the snapshot's record")?;
        let shell = match snapshot {
            Some(own) => own.shell,
            None => Exported::find(config.as_bytes())?.map(|exported| exported.shell).unwrap_or_default(),
        };
        Ok(shell.into_iter().map(Into::into).collect())
    }

    /// Makes it the snapshot that `record` describes, if it describes one.
    pub(super) fn with_snapshot(
        self,
        record: &Record,
        layer_store: &Arc<LayerStore>,
    ) -> Result<Self, ImageError> {
        let Some(own) = &record.snapshot else {
            return match Exported::find(record.config.as_bytes())? {
                Some(exported) => self.with_exported(exported),
                None => Ok(self),
            };
        };
        let load = |names: &Vec<String>| {
            names
                .iter()
                .map(|name| layer_store.load(name.clone()))
                .collect::<io::Result<_>>()
                .map(OwnLayer::new)
        };
        let generations =
            own.generations.iter().map(|names| load(names).map(Arc::new)).collect::<io::Result<_>>()?;
        let overlays = own.overlays.iter().map(load).collect::<io::Result<_>>()?;
        Ok(self.with_own_layers(own, generations, overlays))
    }

    fn with_own_layers(
        mut self,
        own: &OwnRecord,
        generations: Vec<Arc<OwnLayer>>,
        overlays: Vec<OwnLayer>,
    ) -> Self {
        self.directories.splice(..0, generations.iter().rev().flat_map(|own| own.directories()));
        set_variables(&mut self.config.env, own.variables.iter());
        self.config.user = own.user.clone().unwrap_or(self.config.user);
        self.snapshot = Some(Snapshot {
            description: own.description.clone(),
            root_layers: self.layers.len(),
            generations,
            overlays: overlays
                .into_iter()
                .map(|own| Overlay { directories: own.directories(), own })
                .collect(),
            variables: own.variables.clone(),
            user: own.user.clone(),
        });
        self
    }

    fn with_exported(mut self, Exported { description, places, .. }: Exported) -> Result<Self, ImageError> {
        let mut overlays = Vec::new();
        for (index, directory) in &places {
            let tree = self.layers.get(*index).map(|(_, tree)| tree.path());
            // This follows no symlink, so the directory lies in the layer.
            let found = tree
                .map(|tree| Directory::open(tree, Need::Read)?.child(directory, Need::Read))
                .transpose()?;
            let (Some(tree), Some(Some(_))) = (tree, found) else {
                invalid!("the snapshot's layer {index} lacks the directory {directory:?}");
            };
            overlays.push(Overlay { directories: vec![tree.join(directory)], own: OwnLayer::default() });
        }
        let root_layers = self.layers.len().saturating_sub(places.len());
        self.directories.clear();
        for (_, tree) in &self.layers[..root_layers] {
            stack(&mut self.directories, tree);
        }
        let variables = BTreeMap::new();
        self.snapshot = Some(Snapshot {
            description,
            root_layers,
            generations: Vec::new(),
            overlays,
            variables,
            user: None,
        });
        Ok(self)
    }
}

/// Sets or unsets variables in an image's list of `NAME=value`.
fn set_variables<'a>(
    env: &mut Vec<String>,
    variables: impl Iterator<Item = (&'a String, &'a Option<String>)>,
) {
    let variables: BTreeMap<&str, _> = variables.map(|(name, value)| (name.as_str(), value)).collect();
    env.retain(|entry| entry.split_once('=').is_none_or(|(name, _)| !variables.contains_key(name)));
    env.extend(variables.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))));
}

fn description_of(image: &Image) -> &Description {
    &image.snapshot().expect("only a snapshot is listed as one").description
}

impl Store {
    /// The snapshot with this id, or else the newest of this name. This does not block.
    pub fn find_snapshot(&self, id_or_name: &str) -> Option<Arc<Image>> {
        let snapshots = &self.catalog.lock().snapshots;
        let by_name = || {
            let named =
                snapshots.values().filter(|image| description_of(image).name.as_deref() == Some(id_or_name));
            named.max_by_key(|image| description_of(image).created_at)
        };
        id_or_name.parse().ok().and_then(|id: Uuid| snapshots.get(&id)).or_else(by_name).cloned()
    }

    /// Newest first. This does not block.
    pub fn snapshots(&self) -> Vec<Arc<Image>> {
        let mut snapshots: Vec<_> = self.catalog.lock().snapshots.values().cloned().collect();
        snapshots.sort_by_key(|image| {
            let Description { created_at, id, .. } = description_of(image);
            std::cmp::Reverse((*created_at, *id))
        });
        snapshots
    }

    /// Refuses if there is no room for another snapshot. This does not block.
    pub fn check_snapshot_count(&self) -> Result<(), ImageError> {
        if self.catalog.lock().snapshots.len() >= MAX_SNAPSHOTS {
            return Err(ImageError::TooLarge(format!(
                "there are {MAX_SNAPSHOTS} snapshots; delete one first"
            )));
        }
        Ok(())
    }

    fn snapshot_path(&self, id: Uuid) -> PathBuf {
        self.files.root.join(SNAPSHOTS).join(id.to_string())
    }

    /// Lists `image` among the snapshots, unless one with its id is there. Returns that id.
    pub(crate) fn keep_snapshot(&self, image: &Arc<Image>) -> Result<Uuid, ImageError> {
        let id = description_of(image).id;
        let _writing = self.writing.lock();
        if !self.catalog.lock().snapshots.contains_key(&id) {
            self.check_snapshot_count()?;
            let path = self.snapshot_path(id);
            // The file may be in place although its directory was not flushed, and the image is about to go.
            write_durably(&path, &image.id()).inspect_err(|_| drop(fs::remove_file(&path)))?;
            self.catalog.lock().snapshots.insert(id, image.clone());
        }
        Ok(id)
    }

    /// Returns false if there is no such snapshot. Its layers go once nothing uses them.
    pub fn remove_snapshot(&self, id: Uuid) -> io::Result<bool> {
        let _writing = self.writing.lock();
        // One that is damaged has only its file.
        let is_listed = self.catalog.lock().snapshots.contains_key(&id);
        if !is_listed && !self.snapshot_path(id).try_exists()? {
            return Ok(false);
        }
        // It must be gone from the disk before any of its layers is.
        let removed = match fs::remove_file(self.snapshot_path(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
        removed
            .and_then(|()| self.files.flush(SNAPSHOTS))
            .context(format_args!("remove the snapshot {id}"))?;
        let _removed = self.catalog.lock().snapshots.remove(&id);
        Ok(true)
    }
}
