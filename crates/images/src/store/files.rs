//! The store's directory, and the files in it that last as long as something holds them.
//!
//! Each gets a random name, so one that is being removed never collides with its successor. A file that
//! no record names is an interrupted daemon's, and the next start removes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use execd_layers::LayerStore;
use execd_sys::{IoContext, failpoint};
use serde::Serialize;
use uuid::Uuid;

pub const BLOBS: &str = "blobs";
pub const TREES: &str = "layers";
pub const RECORDS: &str = "records";
pub const NAMES: &str = "names";
pub const SNAPSHOTS: &str = "snapshots";
/// The extension of the empty file beside a tree which says that all of it is on disk.
pub const FLUSHED: &str = "flushed";

pub struct Files {
    pub root: PathBuf,
    pub bytes: AtomicU64,
    /// While this is set, dropping a `Held` removes nothing.
    pub is_closed: AtomicBool,
}

impl Files {
    /// It starts closed.
    pub fn open(root: PathBuf) -> io::Result<Arc<Self>> {
        for name in [BLOBS, TREES, RECORDS, NAMES, SNAPSHOTS] {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(root.join(name))?;
        }
        // Layers hold setuid programs, which the host's users must not reach.
        if fs::metadata(&root)?.permissions().mode() & 0o077 != 0 {
            fs::set_permissions(&root, fs::Permissions::from_mode(0o700))?;
        }
        Ok(Arc::new(Self { root, bytes: 0.into(), is_closed: true.into() }))
    }

    /// Reserves a new name in `directory`.
    pub fn reserve(self: &Arc<Self>, directory: &str) -> Held {
        self.hold(directory, &Uuid::new_v4().simple().to_string())
    }

    pub fn hold(self: &Arc<Self>, directory: &str, name: &str) -> Held {
        Held { files: self.clone(), path: self.root.join(directory).join(name), bytes: 0 }
    }

    pub fn flush(&self, directory: &str) -> io::Result<()> {
        File::open(self.root.join(directory))?.sync_all()
    }

    /// The names in `directory`.
    pub fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(self.root.join(directory))?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }
}

/// A file or a tree that is removed when this is dropped.
pub struct Held {
    files: Arc<Files>,
    path: PathBuf,
    bytes: u64,
}

impl Held {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).expect("it was made from a string")
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds it to the store's size.
    pub fn counted(mut self, bytes: u64) -> Self {
        self.files.bytes.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        self
    }

    /// Removes it on this thread, so that its space is free when an error is reported.
    pub fn remove_now(&self) {
        remove(self.path.clone());
    }
}

fn remove(path: PathBuf) {
    let _ = fs::remove_file(path.with_extension(FLUSHED));
    // It is renamed first, so that a half-removed tree is never taken for a whole one.
    let discarded = path.with_extension("discarded");
    let is_renamed = fs::rename(&path, &discarded).is_ok();
    failpoint::hit("image-discarded");
    LayerStore::remove_discarded(if is_renamed { discarded } else { path });
}

impl Drop for Held {
    fn drop(&mut self) {
        self.files.bytes.fetch_sub(self.bytes, Relaxed);
        if self.files.is_closed.load(Relaxed) {
            return;
        }
        let path = std::mem::take(&mut self.path);
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => {
                runtime.spawn_blocking(|| remove(path));
            }
            Err(_) => remove(path),
        }
    }
}

/// Puts `value` at `path` as JSON, whole or not at all, and on disk before it returns.
pub fn write_durably(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let draft = path.with_extension("new");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.parent().expect("it lies in the store"))?.sync_all()
    };
    let written = write();
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written.context("write to the image store")
}
