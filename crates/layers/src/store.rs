//! Layers that never change again. Checkpoints and sessions share them, and the last user frees one.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io};

use parking_lot::{Mutex, MutexGuard};

use crate::layer::{UPPER, is_random_name, random_name};
use crate::tree::{self, remove_tree};

const REMOVAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Runs blocking work on another thread. Removing a large layer takes too long for whoever drops it.
pub type Spawn = fn(Box<dyn FnOnce() + Send>);

/// The directory that holds all frozen layers.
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

    /// Removes a layer that nothing uses any more. If the daemon is out of descriptors, which is when
    /// clients are told to delete sessions, a task tries again later. Call it on a blocking thread.
    pub fn remove_discarded(path: PathBuf) {
        match remove_tree(&path) {
            Ok(()) => {}
            Err(error) if execd_sys::is_out_of_fds(&error) => {
                tokio::spawn(async move {
                    tokio::time::sleep(REMOVAL_RETRY_DELAY).await;
                    tokio::task::spawn_blocking(move || Self::remove_discarded(path));
                });
            }
            Err(error) => tracing::warn!(%error, "a discarded layer stays until the next start"),
        }
    }

    /// From now on layers stay on disk, for the next daemon to sort out.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    fn in_use(&self) -> MutexGuard<'_, HashMap<String, Weak<LowerLayer>>> {
        self.in_use.lock()
    }

    fn recovered(&self) -> MutexGuard<'_, Option<Vec<Arc<LowerLayer>>>> {
        self.recovered.lock()
    }

    /// An overlay refuses a lower layer that lies inside another on the same filesystem.
    pub(super) fn stacks_on(&self, workspace: &Path) -> bool {
        let device = |path: &Path| fs::metadata(path).map(|meta| meta.dev()).ok();
        !self.path.starts_with(workspace) || device(&self.path) != device(workspace)
    }

    /// A name on the shelf. Whatever is put there goes when the name is dropped.
    pub(super) fn reserve(self: &Arc<Self>) -> LowerLayer {
        LowerLayer { shelf: self.clone(), name: random_name(), bytes: 0 }
    }

    pub(super) fn load(self: &Arc<Self>, name: String) -> io::Result<Arc<LowerLayer>> {
        let known = self.in_use().get(&name).and_then(Weak::upgrade);
        if let Some(frozen) = known {
            return Ok(frozen);
        }
        let upper = self.path.join(&name).join(UPPER);
        if !is_random_name(name.as_ref()) || !upper.try_exists()? {
            return Err(io::Error::other(format!("the frozen layer {name:?} is missing")));
        }
        let frozen = LowerLayer { shelf: self.clone(), name, bytes: 0 }.share(tree::usage(&upper));
        if let Some(recovered) = &mut *self.recovered() {
            recovered.push(frozen.clone());
        }
        Ok(frozen)
    }
}

pub struct LowerLayer {
    shelf: Arc<LayerStore>,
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

    pub(super) fn directory(&self) -> PathBuf {
        self.shelf.path.join(&self.name)
    }

    pub(super) fn share(mut self, bytes: u64) -> Arc<Self> {
        self.bytes = bytes;
        self.shelf.bytes.fetch_add(bytes, Relaxed);
        let frozen = Arc::new(self);
        frozen.shelf.in_use().insert(frozen.name.clone(), Arc::downgrade(&frozen));
        frozen
    }
}

impl Drop for LowerLayer {
    fn drop(&mut self) {
        self.shelf.in_use().remove(&self.name);
        self.shelf.bytes.fetch_sub(self.bytes, Relaxed);
        if self.shelf.closed.load(Relaxed) {
            return;
        }
        let directory = self.directory();
        (self.shelf.spawn)(Box::new(move || {
            // First, so that a half-removed layer is never taken for a whole one.
            let _ = fs::rename(directory.join(UPPER), directory.join("discarded"));
            LayerStore::remove_discarded(directory);
        }));
    }
}
