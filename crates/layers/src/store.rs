//! The store of lower layers, which never change again. Checkpoints and sessions share them, and the last
//! user frees one.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io, thread};

use parking_lot::{Mutex, MutexGuard};

use crate::overlay::UPPER;
use crate::random_name::{is_random_name, random_name};
use crate::tree::{self, remove_tree};

const REMOVAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Runs blocking work on another thread. Removing a large layer takes too long for whoever drops it.
pub type Spawn = fn(Box<dyn FnOnce() + Send>);

/// The directory that holds all lower layers.
pub struct LayerStore {
    path: PathBuf,
    in_use: Mutex<HashMap<String, Weak<LowerLayer>>>,
    /// What was loaded before the sweep. A session that fails to load must not free what the next needs.
    recovered: Mutex<Option<Vec<Arc<LowerLayer>>>>,
    bytes: AtomicU64,
    closed: AtomicBool,
    spawn: Spawn,
}

impl LayerStore {
    pub fn open(path: PathBuf, spawn: Spawn) -> io::Result<Arc<Self>> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let recovered = Mutex::new(Some(Vec::new()));
        Ok(Arc::new(Self {
            path,
            in_use: Mutex::default(),
            recovered,
            bytes: 0.into(),
            closed: false.into(),
            spawn,
        }))
    }

    /// The size of all its layers, each counted once.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Removes what an earlier daemon left and no session has loaded.
    pub fn sweep(&self) -> io::Result<()> {
        let is_in_use = |name: &OsString| name.to_str().is_some_and(|name| self.in_use().contains_key(name));
        let names = fs::read_dir(&self.path)?.flatten().map(|entry| entry.file_name());
        let mut unused = names.filter(|name| is_random_name(name) && !is_in_use(name));
        let swept = unused.try_for_each(|name| remove_tree(&self.path.join(name)));
        drop(self.recovered().take());
        swept
    }

    /// Removes a layer that nothing uses any more. If the daemon is out of fds, which is when
    /// clients are told to delete sessions, a thread tries again later. Call it on a blocking thread.
    pub fn remove_discarded(path: PathBuf) {
        match remove_tree(&path) {
            Ok(()) => {}
            Err(error) if execd_sys::is_out_of_fds(&error) => remove_later(path),
            Err(error) => tracing::warn!(%error, "a discarded layer stays until the next start"),
        }
    }

    /// From now on layers stay on disk, and the next daemon's `sweep` removes the unused ones.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    fn in_use(&self) -> MutexGuard<'_, HashMap<String, Weak<LowerLayer>>> {
        self.in_use.lock()
    }

    fn recovered(&self) -> MutexGuard<'_, Option<Vec<Arc<LowerLayer>>>> {
        self.recovered.lock()
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Reserves a name in the store. Whatever is put there is removed when the result is dropped.
    pub(super) fn reserve(self: &Arc<Self>) -> LowerLayer {
        LowerLayer { store: self.clone(), name: random_name(), bytes: 0 }
    }

    /// An empty directory, which is removed when the result is dropped, or else at the next start.
    pub fn temporary_directory(self: &Arc<Self>) -> io::Result<Arc<LowerLayer>> {
        let reserved = self.reserve().share(0);
        fs::DirBuilder::new().mode(0o700).create(reserved.directory())?;
        Ok(reserved)
    }

    pub fn load(self: &Arc<Self>, name: String) -> io::Result<Arc<LowerLayer>> {
        let known = self.in_use().get(&name).and_then(Weak::upgrade);
        if let Some(layer) = known {
            return Ok(layer);
        }
        let upper = self.path.join(&name).join(UPPER);
        if !is_random_name(name.as_ref()) || !upper.try_exists()? {
            return Err(io::Error::other(format!("the frozen layer {name:?} is missing")));
        }
        let layer = LowerLayer { store: self.clone(), name, bytes: 0 }.share(tree::usage(&upper));
        if let Some(recovered) = &mut *self.recovered() {
            recovered.push(layer.clone());
        }
        Ok(layer)
    }
}

/// Queues `path` for another try. One thread serves the whole queue, and ends after one round.
fn remove_later(path: PathBuf) {
    static QUEUE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let retry = || {
        thread::sleep(REMOVAL_RETRY_DELAY);
        let paths = std::mem::take(&mut *QUEUE.lock());
        paths.into_iter().for_each(LayerStore::remove_discarded);
    };
    let mut queue = QUEUE.lock();
    if queue.is_empty()
        && let Err(error) = thread::Builder::new().name("remove-layers".into()).spawn(retry)
    {
        tracing::warn!(%error, "a discarded layer stays until the next start");
        return;
    }
    queue.push(path);
}

/// A directory in the store, usually one read-only layer. Dropping the last `Arc` removes it.
pub struct LowerLayer {
    store: Arc<LayerStore>,
    name: String,
    bytes: u64,
}

impl LowerLayer {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The disk space that its files take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn directory(&self) -> PathBuf {
        self.store.path.join(&self.name)
    }

    /// Counts `bytes` more while it is being filled, unless that takes the store past `ceiling`.
    pub(super) fn grow(&mut self, bytes: u64, ceiling: u64) -> bool {
        let add = |total: u64| total.checked_add(bytes).filter(|total| *total <= ceiling);
        let fits = self.store.bytes.fetch_update(Relaxed, Relaxed, add).is_ok();
        self.bytes += if fits { bytes } else { 0 };
        fits
    }

    /// Counts it as in use, with this size.
    pub(super) fn share(mut self, bytes: u64) -> Arc<Self> {
        // The addition wraps too, so this also subtracts.
        self.store.bytes.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.bytes = bytes;
        let layer = Arc::new(self);
        layer.store.in_use().insert(layer.name.clone(), Arc::downgrade(&layer));
        layer
    }
}

impl Drop for LowerLayer {
    fn drop(&mut self) {
        self.store.in_use().remove(&self.name);
        self.store.bytes.fetch_sub(self.bytes, Relaxed);
        if self.store.closed.load(Relaxed) {
            return;
        }
        let directory = self.directory();
        (self.store.spawn)(Box::new(move || {
            // It is renamed first, so that a half-removed layer is never taken for a whole one.
            let _ = fs::rename(directory.join(UPPER), directory.join("discarded"));
            LayerStore::remove_discarded(directory);
        }));
    }
}
