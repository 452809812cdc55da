//! Adds an image to the store: first its layers, in any order, and then its record and its name.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use execd_layers::usage;
use execd_sys::failpoint;

use super::Store;
use super::files::{BLOBS, Held, RECORDS, TREES, write_durably};
use super::image::{Image, LayerRecord, Record, stack};
use super::layer::{Blob, Layer, Tree, TreeFacts};
use super::names::NameRecord;
use super::pipeline::{receive, unpack_stream};
use crate::allowance::Allowance;
use crate::digest::Digest;
use crate::error::{ImageError, invalid};
use crate::oci::{ConfigDocument, Descriptor, Manifest};
use crate::unpack::Unpacked;

/// One pull or load. Dropping it and its layers leaves the store as it was.
pub struct Ingest {
    store: Arc<Store>,
    pub(crate) allowance: Allowance,
}

pub struct NewImage {
    pub uri: String,
    pub manifest: Vec<u8>,
    pub config: Vec<u8>,
    /// As the manifest lists them.
    pub layers: Vec<Layer>,
    /// That of the index from which the manifest was chosen.
    pub index_digest: Option<Digest>,
    /// Only a pulled image may be evicted.
    pub is_pulled: bool,
}

impl Store {
    pub fn ingest(self: &Arc<Self>) -> Ingest {
        let settings = self.settings.get();
        let allowance = Allowance::new(settings.max_image_bytes.ceiling(), settings.max_image_entries as u64);
        Ingest { store: self.clone(), allowance }
    }

    /// Shares a new tree, or gives the one that has appeared meanwhile.
    fn share_tree(&self, directory: Held, key: Digest, unpacked: Unpacked) -> Arc<Tree> {
        let bytes = usage(directory.path());
        let facts = TreeFacts { key: key.clone(), bytes, unpacked };
        let tree = Arc::new(Tree { directory: directory.counted(bytes), facts });
        let mut catalog = self.catalog.lock();
        catalog.unflushed.push((Instant::now(), Arc::downgrade(&tree)));
        catalog.trees.share(key, &tree)
    }
}

impl Ingest {
    /// The layer whose blob has this digest, if the store has it. This does not block.
    pub fn stored(&self, digest: &Digest) -> Option<Layer> {
        let catalog = self.store.catalog.lock();
        let blob = catalog.blobs.get(digest)?;
        Some(Layer { tree: catalog.trees.get(&blob.facts.diff_id), blob })
    }

    /// Stores a tar, plain or compressed, and unpacks it as it arrives.
    pub fn layer(&self, source: impl Read, expected: Option<&Descriptor>) -> Result<Layer, ImageError> {
        self.allowance.check_bytes(expected.map_or(0, |expected| expected.size))?;
        let file = self.store.files.reserve(BLOBS);
        let directory = self.store.files.reserve(TREES);
        let received = receive(source, expected, file.path(), directory.path(), &self.allowance);
        let (facts, unpacked) = received.map_err(|error| {
            file.remove_now();
            directory.remove_now();
            match expected {
                Some(expected) => error.within(format_args!("layer {}", expected.digest)),
                None => error,
            }
        })?;
        failpoint::hit("image-layer");
        let tree = (!unpacked.needs_lowers)
            .then(|| self.store.share_tree(directory, facts.diff_id.clone(), unpacked));
        let blob = Arc::new(Blob { file: file.counted(facts.size), facts });
        let blob = self.store.catalog.lock().blobs.share(blob.digest().clone(), &blob);
        Ok(Layer { blob, tree })
    }

    /// Checks that the parts belong together, and gives the image its name. Other images may be evicted.
    pub fn finish(&self, new: NewImage) -> Result<Arc<Image>, ImageError> {
        let NewImage { uri, manifest, config, layers, index_digest, is_pulled } = new;
        let image = self.assemble(manifest, config, layers)?;
        self.store.name(NameRecord { uri, image: image.id().into(), index_digest, is_pulled }, &image)?;
        self.store.evict();
        Ok(image)
    }

    /// An image with no name yet.
    pub(crate) fn assemble(
        &self,
        manifest: Vec<u8>,
        config: Vec<u8>,
        layers: Vec<Layer>,
    ) -> Result<Arc<Image>, ImageError> {
        let digest = Digest::of(&manifest);
        if let Some(image) = self.store.catalog.lock().manifests.get(&digest) {
            return Ok(image);
        }
        let listed = Manifest::parse(&manifest)?;
        listed.config.digest.check(&Digest::of(&config)).map_err(|error| error.within("the config"))?;
        let ConfigDocument { config: parsed, rootfs, .. } = ConfigDocument::parse(&config)?;
        if rootfs.diff_ids.len() != layers.len() || listed.layers.len() != layers.len() {
            invalid!(
                "the image's config lists {} layers, but it has {}",
                rootfs.diff_ids.len(),
                layers.len()
            );
        }
        for ((layer, descriptor), diff_id) in layers.iter().zip(&listed.layers).zip(&rootfs.diff_ids) {
            let checked =
                descriptor.digest.check(layer.blob.digest()).and(diff_id.check(&layer.blob.facts.diff_id));
            checked.map_err(|error| error.within(format_args!("layer {}", descriptor.digest)))?;
        }

        let mut directories = Vec::new();
        let mut placed = Vec::new();
        let mut chain_id: Option<Digest> = None;
        // What is unpacked again has been counted once already.
        let allowance = self.allowance.renewed();
        for layer in layers {
            let diff_id = &layer.blob.facts.diff_id;
            let chained = |below: Digest| Digest::of(format!("{below} {diff_id}").as_bytes());
            let key = chain_id.map_or_else(|| Digest::of(format!(" {diff_id}").as_bytes()), chained);
            let tree = self.place(&layer, &key, &directories, &allowance);
            let tree = tree.map_err(|error| error.within(format_args!("layer {}", layer.blob.digest())))?;
            stack(&mut directories, &tree);
            placed.push((layer.blob, tree));
            chain_id = Some(key);
        }

        let text = |bytes| {
            String::from_utf8(bytes).map_err(|_| ImageError::Invalid("the image's JSON is not UTF-8".into()))
        };
        let layers = placed.iter().map(LayerRecord::of).collect();
        let content =
            Record { manifest: Some(text(manifest)?), config: text(config)?, layers, snapshot: None };
        let record = self.store.files.reserve(RECORDS);
        let image = Image {
            record,
            digest: Some(digest.clone()),
            config: parsed,
            layers: placed,
            directories,
            snapshot: None,
        };
        let image = Arc::new(image.with_snapshot(&content, &self.store.layer_store)?);
        self.store.flush_directories()?;
        self.store.files.flush(BLOBS)?;
        write_durably(image.record.path(), &content)?;
        failpoint::hit("image-record");
        let mut catalog = self.store.catalog.lock();
        let image = catalog.manifests.share(digest, &image);
        Ok(catalog.images.share(image.id().into(), &image))
    }

    /// The tree that shows `layer` on top of `lowers`.
    fn place(
        &self,
        layer: &Layer,
        chain_id: &Digest,
        lowers: &[PathBuf],
        allowance: &Allowance,
    ) -> Result<Arc<Tree>, ImageError> {
        if let Some(tree) = self.store.catalog.lock().trees.get(chain_id) {
            return Ok(tree);
        }
        if let Some(tree) = &layer.tree
            && tree.facts.unpacked.fits(lowers)?
        {
            return Ok(tree.clone());
        }
        let directory = self.store.files.reserve(TREES);
        let unpacked = unpack_stream(layer.blob.open()?, directory.path(), Some(lowers), allowance);
        let (.., unpacked) = unpacked.inspect_err(|_| directory.remove_now())?;
        Ok(self.store.share_tree(directory, chain_id.clone(), unpacked))
    }
}
