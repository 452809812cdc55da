//! Opens the store: rebuilds its images from their records, and removes what an earlier daemon left over.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fs, io};

use execd_conf::LiveSettings;
use execd_layers::{LayerStore, remove_tree};
use parking_lot::Mutex;

use super::files::{BLOBS, FLUSHED, Files, NAMES, RECORDS, SNAPSHOTS, TREES};
use super::image::{Image, LayerRecord, Record, stack};
use super::layer::{Blob, Tree};
use super::names::{Name, NameRecord};
use super::pipeline::unpack_stream;
use super::{Catalog, Store};
use crate::allowance::Allowance;
use crate::digest::Digest;
use crate::error::{ImageError, invalid};
use crate::oci::Config;

/// Holds the id of the boot in which the trees that are not flushed were last known to be whole.
const BOOT_ID: &str = "boot_id";

impl Store {
    /// Images without a name stay until `sweep`. Snapshots keep layers in `layer_store`.
    pub fn open(
        path: PathBuf,
        layer_store: Arc<LayerStore>,
        settings: LiveSettings,
    ) -> io::Result<Arc<Self>> {
        let files = Files::open(path)?;
        let boot_id = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let is_same_boot =
            !boot_id.is_empty() && fs::read(files.root.join(BOOT_ID)).is_ok_and(|last| last == boot_id);
        let store = Arc::new(Self {
            files,
            settings,
            layer_store,
            catalog: Mutex::default(),
            writing: Mutex::default(),
            last_upkeep: Instant::now().into(),
            evictions: 0.into(),
            are_directories_flushed: false.into(),
        });
        let mut recovery = Recovery {
            store: &store,
            catalog: Catalog::default(),
            blobs: HashMap::new(),
            trees: HashMap::new(),
            is_same_boot,
        };
        recovery.load_all()?;
        if !recovery.catalog.is_damaged {
            recovery.remove_unreferenced()?;
            if !recovery.is_same_boot {
                // Without it, the next start only unpacks more than it need.
                let _ = fs::write(store.files.root.join(BOOT_ID), boot_id);
            }
        }
        *store.catalog.lock() = recovery.catalog;
        Ok(store)
    }

    /// Whether every record could be read. Otherwise no one knows which layers are unused.
    pub fn is_intact(&self) -> bool {
        !self.catalog.lock().is_damaged
    }

    /// Ends the start. If `all_are_held` that sessions need, it removes the images that nothing holds.
    pub fn sweep(&self, all_are_held: bool) {
        self.files.is_closed.store(false, Relaxed);
        let mut catalog = self.catalog.lock();
        if catalog.is_damaged {
            return;
        }
        // A named image is let go in any case, or it could never be evicted.
        let recovered = std::mem::take(&mut catalog.recovered);
        let named: HashSet<_> = catalog.names.values().map(|name| Arc::as_ptr(&name.image)).collect();
        let may_be_needed = |image: &&Arc<Image>| !all_are_held && !named.contains(&Arc::as_ptr(image));
        catalog.recovered = recovered.iter().filter(may_be_needed).cloned().collect();
        // Dropping the others may use the disk.
        drop(catalog);
    }
}

struct Recovery<'a> {
    store: &'a Store,
    catalog: Catalog,
    /// By the names of their files.
    blobs: HashMap<String, Arc<Blob>>,
    trees: HashMap<String, Arc<Tree>>,
    is_same_boot: bool,
}

impl Recovery<'_> {
    fn load_all(&mut self) -> io::Result<()> {
        let named = self.for_each(NAMES, |recovery, file| {
            let path = recovery.store.files.root.join(NAMES).join(file);
            let record: NameRecord = serde_json::from_slice(&fs::read(&path)?).map_err(io::Error::from)?;
            let last_used_at = fs::metadata(&path)?.modified()?;
            let image = recovery.image(&record.image)?;
            if image.digest().is_none() {
                invalid!("it names a snapshot");
            }
            recovery
                .catalog
                .names
                .insert(record.uri.clone(), Name { record, image, last_used_at, is_use_unsaved: false });
            Ok(())
        })?;
        let listed = self.for_each(SNAPSHOTS, |recovery, file| {
            let path = recovery.store.files.root.join(SNAPSHOTS).join(file);
            let record: String = serde_json::from_slice(&fs::read(path)?).map_err(io::Error::from)?;
            let image = recovery.image(&record)?;
            let Some(snapshot) = image.snapshot() else { invalid!("it names no snapshot") };
            recovery.catalog.snapshots.insert(snapshot.description.id, image.clone());
            Ok(())
        })?;
        self.catalog.is_damaged |= !(named && listed);
        // A nameless image that does not load was being removed. A session that needs it says that it is missing.
        self.for_each(RECORDS, |recovery, id| recovery.image(id).map(drop))?;
        Ok(())
    }

    /// Returns whether `load` succeeded for every file in `directory`.
    fn for_each(
        &mut self,
        directory: &str,
        load: impl Fn(&mut Self, &str) -> Result<(), ImageError>,
    ) -> io::Result<bool> {
        let mut all_loaded = true;
        for name in self.store.files.list(directory)? {
            let path = self.store.files.root.join(directory).join(&name);
            if path.extension().is_some() {
                let _ = fs::remove_file(path);
            } else if let Err(error) = load(self, &name) {
                tracing::warn!(?path, %error, "a record of the image store cannot be used");
                all_loaded = false;
            }
        }
        Ok(all_loaded)
    }

    fn image(&mut self, id: &str) -> Result<Arc<Image>, ImageError> {
        if let Some(image) = self.catalog.images.get(id) {
            return Ok(image);
        }
        let record = self.store.files.hold(RECORDS, checked(id)?);
        let mut content = Record::read(record.path())?;
        let config = Config::parse(content.config.as_bytes())?;
        let mut directories = Vec::new();
        let mut layers = Vec::new();
        for layer in std::mem::take(&mut content.layers) {
            let (blob, tree) = self.layer(layer, &directories)?;
            stack(&mut directories, &tree);
            layers.push((blob, tree));
        }
        let digest = content.manifest.as_ref().map(|manifest| Digest::of(manifest.as_bytes()));
        let image = Image { record, digest, config, layers, directories, snapshot: None };
        let image = Arc::new(image.with_snapshot(&content, &self.store.layer_store)?);
        if let Some(digest) = image.digest() {
            self.catalog.manifests.share(digest.clone(), &image);
        }
        self.catalog.images.share(id.into(), &image);
        self.catalog.recovered.push(image.clone());
        Ok(image)
    }

    fn layer(
        &mut self,
        record: LayerRecord,
        lowers: &[PathBuf],
    ) -> Result<(Arc<Blob>, Arc<Tree>), ImageError> {
        let LayerRecord { blob, tree } = record;
        let files = &self.store.files;
        if !self.blobs.contains_key(&blob.name) {
            let file = files.hold(BLOBS, checked(&blob.name)?).counted(blob.facts.size);
            if !file.path().try_exists()? {
                invalid!("the blob of its layer {} is missing", blob.facts.digest);
            }
            let new = Arc::new(Blob { file, facts: blob.facts });
            self.catalog.blobs.share(new.digest().clone(), &new);
            self.blobs.insert(blob.name.clone(), new);
        }
        let blob = self.blobs[&blob.name].clone();
        if let Some(known) = self.trees.get(&tree.name) {
            return Ok((blob, known.clone()));
        }
        let directory = files.hold(TREES, checked(&tree.name)?).counted(tree.facts.bytes);
        let marker = directory.path().with_extension(FLUSHED);
        let exists = directory.path().try_exists()?;
        let is_flushed = exists && marker.try_exists()?;
        if !(is_flushed || exists && self.is_same_boot) {
            tracing::info!(layer = %blob.digest(), "unpacking a layer again, since it may be incomplete");
            // If this is interrupted, the next start must do it again.
            let _ = fs::remove_file(files.root.join(BOOT_ID));
            self.is_same_boot = false;
            remove_tree(&marker)?;
            remove_tree(directory.path())?;
            let lowers = Some(lowers).filter(|_| tree.facts.key != blob.facts.diff_id);
            let unlimited = Allowance::new(u64::MAX, u64::MAX);
            let (_, diff_id, _) = unpack_stream(blob.open()?, directory.path(), lowers, &unlimited)?;
            blob.facts.diff_id.check(&diff_id)?;
        }
        let new = Arc::new(Tree { directory, facts: tree.facts });
        if !is_flushed {
            self.catalog.unflushed.push((Instant::now(), Arc::downgrade(&new)));
        }
        self.catalog.trees.share(new.facts.key.clone(), &new);
        self.trees.insert(tree.name, new.clone());
        Ok((blob, new))
    }

    fn remove_unreferenced(&self) -> io::Result<()> {
        let files = &self.store.files;
        let mut referenced = HashSet::new();
        for image in &self.catalog.recovered {
            referenced.insert(image.id());
            referenced.extend(
                image.layers.iter().flat_map(|(blob, tree)| [blob.file.name(), tree.directory.name()]),
            );
        }
        for directory in [RECORDS, BLOBS, TREES] {
            for name in files.list(directory)? {
                if !referenced.contains(
                    name.strip_suffix(FLUSHED).map_or(name.as_str(), |stem| stem.trim_end_matches('.')),
                ) {
                    LayerStore::remove_discarded(files.root.join(directory).join(name));
                }
            }
        }
        Ok(())
    }
}

/// Refuses a name from a record that the store cannot have chosen.
fn checked(name: &str) -> Result<&str, ImageError> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-') {
        invalid!("{name:?} is not a name in the store");
    }
    Ok(name)
}
