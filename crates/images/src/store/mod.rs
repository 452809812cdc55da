//! The store of images and snapshots. `docs/state-directory.md` gives its format.
//!
//! A name holds an image, and an image holds its layers. Whatever loses its last holder is removed. Each
//! step writes a file only after all that it refers to, so an interrupted one leaves only unreferenced files.
//! Everything here blocks, unless it says otherwise.

mod export;
mod files;
mod image;
mod ingest;
mod layer;
mod names;
mod pipeline;
mod recover;
pub(crate) mod snapshot;

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::hash::Hash;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use execd_conf::LiveSettings;
use execd_layers::LayerStore;
use parking_lot::Mutex;
use uuid::Uuid;

pub use self::export::Export;
use self::files::{FLUSHED, Files};
pub use self::image::Image;
pub use self::ingest::{Ingest, NewImage};
use self::layer::Tree;
pub use self::layer::{Blob, Layer};
pub use self::names::Listed;
use self::names::Name;
pub(crate) use self::names::NameRecord;
use crate::digest::Digest;

/// By then the kernel has written most of a new tree by itself, so a flush holds nothing else up.
const FLUSH_DELAY: Duration = Duration::from_secs(40);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Store {
    files: Arc<Files>,
    settings: LiveSettings,
    layer_store: Arc<LayerStore>,
    /// Never held while the disk is used.
    catalog: Mutex<Catalog>,
    /// Held while a name changes, so that the disk and the catalog agree.
    writing: Mutex<()>,
    /// When the last upkeep ended. It is locked while one runs.
    last_upkeep: Mutex<Instant>,
    evictions: AtomicU64,
    /// Whether the store's own directories are known to be on disk.
    are_directories_flushed: AtomicBool,
}

#[derive(Default)]
struct Catalog {
    names: BTreeMap<String, Name>,
    has_unsaved_uses: bool,
    /// By the ids that clients know, which are not those of their records.
    snapshots: HashMap<Uuid, Arc<Image>>,
    /// By id.
    images: Shared<String, Image>,
    manifests: Shared<Digest, Image>,
    blobs: Shared<Digest, Blob>,
    trees: Shared<Digest, Tree>,
    /// Oldest first.
    unflushed: Vec<(Instant, Weak<Tree>)>,
    /// All that was found at the start, until the sessions that need any of it have been loaded.
    recovered: Vec<Arc<Image>>,
    /// Whether some record could not be read at the start.
    is_damaged: bool,
}

/// Finds what others hold, without keeping it.
struct Shared<K, T>(HashMap<K, Weak<T>>);

impl<K, T> Default for Shared<K, T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq, T> Shared<K, T> {
    fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Arc<T>>
    where
        K: Borrow<Q>,
    {
        self.0.get(key)?.upgrade()
    }

    /// The one that has this key already, or else `new`.
    fn share(&mut self, key: K, new: &Arc<T>) -> Arc<T> {
        self.get(&key).unwrap_or_else(|| {
            if self.0.len() == self.0.capacity() {
                self.0.retain(|_, held| held.strong_count() > 0);
            }
            self.0.insert(key, Arc::downgrade(new));
            new.clone()
        })
    }
}

pub struct Stats {
    /// The disk space of all blobs and unpacked layers.
    pub bytes: u64,
    /// The number of names.
    pub images: usize,
    pub snapshots: usize,
    /// Since the daemon started.
    pub evictions: u64,
}

impl Store {
    /// The image or snapshot with this id, if anything still holds it. This does not block.
    pub fn get(&self, id: &str) -> Option<Arc<Image>> {
        self.catalog.lock().images.get(id)
    }

    /// What a save or a push means by `source`: a snapshot's id or name, or an image's name. This does not block.
    pub fn source(&self, source: &str) -> Option<Arc<Image>> {
        self.find_snapshot(source).or_else(|| self.find(source))
    }

    /// This does not block.
    pub fn stats(&self) -> Stats {
        let catalog = self.catalog.lock();
        Stats {
            bytes: self.files.bytes.load(Relaxed),
            images: catalog.names.len(),
            snapshots: catalog.snapshots.len(),
            evictions: self.evictions.load(Relaxed),
        }
    }

    /// Whether `upkeep` has work. This does not block.
    pub fn is_upkeep_due(&self) -> bool {
        self.last_upkeep.try_lock().is_some_and(|last| last.elapsed() >= UPKEEP_INTERVAL)
            && (self.is_flush_due() || self.catalog.lock().has_unsaved_uses || self.is_over_total())
    }

    fn is_flush_due(&self) -> bool {
        self.catalog.lock().unflushed.first().is_some_and(|(made, _)| made.elapsed() >= FLUSH_DELAY)
    }

    /// Evicts what was in use until now, and writes down what has changed.
    pub fn upkeep(&self) {
        let Some(mut last) = self.last_upkeep.try_lock() else { return };
        self.evict();
        self.save_uses();
        if self.is_flush_due() {
            self.flush_trees();
        }
        *last = Instant::now();
    }

    /// From now on nothing is removed here or in the layer store, and the next start removes what is unused. This does not block.
    pub fn close(&self) {
        self.files.is_closed.store(true, Relaxed);
        self.layer_store.close();
    }

    /// Spares the next start any work, also after a reboot.
    pub fn flush(&self) {
        self.save_uses();
        self.flush_trees();
    }

    fn flush_trees(&self) {
        let unflushed = std::mem::take(&mut self.catalog.lock().unflushed);
        let trees: Vec<_> = unflushed.iter().filter_map(|(_, tree)| tree.upgrade()).collect();
        if trees.is_empty() {
            return;
        }
        let flush = || {
            rustix::fs::syncfs(File::open(&self.files.root)?)?;
            trees.iter().try_for_each(|tree| File::create(tree.path().with_extension(FLUSHED)).map(drop))
        };
        if let Err(error) = flush() {
            tracing::warn!(%error, "some layers of images will be unpacked again after a reboot");
        }
    }

    /// Makes sure that the path to the store's files is on disk.
    fn flush_directories(&self) -> io::Result<()> {
        if !self.are_directories_flushed.load(Relaxed) {
            self.files.root.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())?;
            self.are_directories_flushed.store(true, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Store {
    /// Its images are dropped next, which must not delete them.
    fn drop(&mut self) {
        self.close();
    }
}
