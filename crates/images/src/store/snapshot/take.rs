//! Stores a new snapshot: first its layers are flushed, then its record is written, and then it is listed.

use std::collections::BTreeMap;
use std::sync::Arc;

use execd_layers::{LayerError, LowerLayer, SnapshotSpace, merge_layers};
use execd_sys::IoContext;
use serde_json::{Map, Value, json};

use super::description::CONFIG_FIELD;
use super::{Description, OwnLayer, OwnRecord, Statement};
use crate::error::ImageError;
use crate::oci::{self, Config, MAX_LAYERS};
use crate::store::Store;
use crate::store::files::{RECORDS, write_durably};
use crate::store::image::{Image, LayerRecord, Record, stack};

/// The most lower layers that a chain of snapshots adds to an image. Each slows look-ups a little.
const MAX_OWN_DIRECTORIES: usize = 32;

pub struct NewSnapshot {
    pub description: Description,
    /// The image or snapshot from which the session began.
    pub parent: Option<Arc<Image>>,
    /// What the session has added to the image, newest first.
    pub root: Vec<Arc<LowerLayer>>,
    /// For each overlay of the description, layers that hold all of it, newest first.
    pub overlays: Vec<Vec<Arc<LowerLayer>>>,
    /// Those that the session has set or unset.
    pub variables: BTreeMap<String, Option<String>>,
    /// In the form of an image's `USER`.
    pub user: Option<String>,
    pub shell: Vec<Statement>,
    /// The most bytes that merging layers may take.
    pub room: u64,
}

/// The config of the image under `parent`, or else that of an empty image.
fn base_config(parent: Option<&Image>) -> Result<String, ImageError> {
    let Some(parent) = parent else {
        return Ok(json!({"architecture": oci::architecture(), "os": "linux", "rootfs": {"type": "layers"}})
            .to_string());
    };
    let record = Record::read(parent.record.path()).context("read the image's record")?;
    let mut config: Map<String, Value> = oci::parse("image's config", record.config.as_bytes())?;
    config.remove(CONFIG_FIELD);
    Ok(Value::Object(config).to_string())
}

impl Store {
    /// Once this returns, the snapshot survives a crash of the host.
    pub fn add_snapshot(&self, new: NewSnapshot) -> Result<Arc<Image>, ImageError> {
        let NewSnapshot { description, parent, root, overlays, variables, user, shell, room } = new;
        let earlier = parent.as_deref().and_then(Image::snapshot);
        let all_layers = parent.as_deref().map(|parent| parent.layers.as_slice()).unwrap_or_default();
        let layers = all_layers[..earlier.map_or(all_layers.len(), |earlier| earlier.root_layers)].to_vec();

        let mut generations = earlier.map(|earlier| earlier.generations.clone()).unwrap_or_default();
        let mut flushed = generations.len();
        generations.extend((!root.is_empty()).then(|| Arc::new(OwnLayer::new(root))));
        let lowers: Vec<_> = generations.iter().rev().flat_map(|own| own.lowers.clone()).collect();
        let layer_count = layers.len() + generations.len() + overlays.len();
        if lowers.len() > MAX_OWN_DIRECTORIES || layer_count > MAX_LAYERS && generations.len() > 1 {
            let space = SnapshotSpace { layer_store: &self.layer_store, room };
            let merged = merge_layers(&lowers, space).map_err(|error| match error {
                LayerError::OverQuota => ImageError::TooLarge(
                    "merging the snapshot's layers would pass upper_total_max_bytes".into(),
                ),
                other => other.into(),
            })?;
            generations = vec![Arc::new(OwnLayer::new(vec![merged]))];
            flushed = 0;
        }
        let unflushed = generations[flushed..].iter().flat_map(|own| &own.lowers);
        self.layer_store.flush(unflushed.chain(overlays.iter().flatten()))?;

        let names = |lowers: &[Arc<LowerLayer>]| {
            lowers.iter().map(|lower| lower.name().to_owned()).collect::<Vec<_>>()
        };
        let mut all_variables = earlier.map(|earlier| earlier.variables.clone()).unwrap_or_default();
        all_variables.extend(variables);
        let own = OwnRecord {
            description,
            generations: generations.iter().map(|own| names(&own.lowers)).collect(),
            overlays: overlays.iter().map(|lowers| names(lowers)).collect(),
            variables: all_variables,
            user: user.or_else(|| earlier?.user.clone()),
            shell: shell.into_iter().map(Into::into).collect(),
        };
        let config = base_config(parent.as_deref())?;
        let mut directories = Vec::new();
        layers.iter().for_each(|(_, tree)| stack(&mut directories, tree));
        let layer_records = layers.iter().map(LayerRecord::of).collect();
        let record = self.files.reserve(RECORDS);
        let image = Image {
            record,
            digest: None,
            config: Config::parse(config.as_bytes())?,
            layers,
            directories,
            snapshot: None,
        };
        let overlays = overlays.into_iter().map(OwnLayer::new).collect();
        let image = Arc::new(image.with_own_layers(&own, generations, overlays));

        self.flush_directories()?;
        let content = Record { manifest: None, config, layers: layer_records, snapshot: Some(own) };
        write_durably(image.record.path(), &content)?;
        self.catalog.lock().images.share(image.id().into(), &image);
        self.keep_snapshot(&image)?;
        Ok(image)
    }
}
