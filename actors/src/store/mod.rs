//! The state directory. `docs/state-directory.md` gives its format. Everything here blocks.

mod directory;
pub mod disk;
mod manifest;
mod reserve;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use execd_bwrap::MountPoints;
use execd_conf::LiveSettings;
use execd_layers::{Journals, Layer, LayerStore, Markers, remove_tree};
use execd_sys::IoContext;
use uuid::Uuid;

pub use self::directory::SessionDirectory;
use self::disk::Disk;
pub use self::manifest::Manifest;
pub use self::reserve::DiskReserve;
use crate::spec::SessionSpec;

const FORMAT_VERSION: &str = "1";
/// Present once nothing writes to a session's layers and all of them is on disk.
const FLUSHED: &str = "flushed";
const NOT_FLUSHED: &str = "the host went down before they were flushed to disk";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The daemon can run without stored layers.
    #[error(transparent)]
    Unusable(#[from] io::Error),
    /// The daemon must not start: the data there is someone else's.
    #[error("{0}")]
    Foreign(String),
    /// The daemon must not start: the sessions there cannot be served.
    #[error(transparent)]
    Recovery(io::Error),
}

impl StoreError {
    pub fn recovery(error: impl Into<io::Error>) -> Self {
        Self::Recovery(error.into())
    }
}

/// A session found on disk.
pub struct Stored {
    pub id: Uuid,
    pub manifest: Manifest,
    pub directory: SessionDirectory,
    pub layers: Vec<Option<Layer>>,
    /// Why its layers cannot be trusted.
    pub damage: Option<String>,
}

/// Empty until the state directory has been opened, which a full disk can delay.
pub type StoreSlot = Arc<OnceLock<Arc<Store>>>;

pub struct Store {
    sessions: PathBuf,
    pub layer_store: Arc<LayerStore>,
    pub images: Arc<execd_images::Store>,
    pub mount_points: MountPoints,
    pub journals: Journals,
    pub reserve: Arc<DiskReserve>,
    /// Its file is locked for as long as the daemon runs.
    disk: Arc<Disk>,
}

impl Store {
    pub fn open(root: &Path, settings: LiveSettings) -> Result<Self, StoreError> {
        let step = format_args!("use upper_root {root:?}");
        fs::DirBuilder::new().recursive(true).mode(0o700).create(root).context(step)?;
        let lock = File::options().create(true).append(true).open(root.join("lock")).context(step)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(StoreError::Foreign(format!(
                "another execd uses upper_root {root:?}; give this one its own"
            )));
        }
        if !Markers::of_this_daemon().fit_on(&lock) {
            let cause = "its filesystem lacks the extended attributes that an overlay needs, as a tmpfs does \
                         before Linux 6.6 unless the daemon is the host's root";
            Err(io::Error::other(cause)).context(step)?;
        }
        let format = match fs::read(root.join("format")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.context(step)?,
        };
        match String::from_utf8_lossy(&format).trim() {
            FORMAT_VERSION => {}
            "" => fs::write(root.join("format"), format!("{FORMAT_VERSION}\n")).context(step)?,
            other => {
                let message = format!(
                    "upper_root {root:?} has format {other:?}; this execd reads format {FORMAT_VERSION}"
                );
                return Err(StoreError::Foreign(message));
            }
        }
        let root = fs::canonicalize(root).context(step)?;
        let layer_store = LayerStore::open(root.join("frozen"), spawn_removal).context(step)?;
        let images =
            execd_images::Store::open(root.join("images"), layer_store.clone(), settings).context(step)?;
        let mount_points = MountPoints::new(root.join("mount-points"));
        let journals = Journals::open(root.join("journals")).context(step)?;
        let sessions = root.join("sessions");
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&sessions).context(step)?;
        let disk = Disk::open_state_disk(lock).context(step)?;
        let reserve = DiskReserve::open(root.join("reserve"), disk.clone());
        Ok(Self { sessions, layer_store, images, mount_points, journals, reserve, disk })
    }

    pub fn path(&self) -> &Path {
        &self.sessions
    }

    /// The directory of the named volumes. It is created along with the first of them.
    pub fn volumes(&self) -> PathBuf {
        self.sessions.with_file_name("volumes")
    }

    /// The directory for a new session's layers. It is created along with the first of them.
    pub fn directory(&self, id: Uuid) -> SessionDirectory {
        SessionDirectory::new(self.sessions.join(id.to_string()))
    }

    fn ids(&self) -> io::Result<Vec<Uuid>> {
        let names = fs::read_dir(&self.sessions)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| name.to_str()?.parse().ok()).collect())
    }

    /// Finishes or undoes the commits that an earlier daemon left, loads its sessions, and removes the rest.
    pub fn recover(&self, default_retention: Duration) -> io::Result<Vec<Stored>> {
        if let Err(error) = self.journals.recover_all() {
            tracing::error!(%error, "an interrupted commit stays as it is, until the next commit or start");
        }
        let mut sessions = Vec::new();
        let mut all_read = true;
        for id in self.ids()? {
            match self.load(id, default_retention) {
                Ok(Some(stored)) => {
                    // One that was not flushed will never be served, so it needs no layer.
                    all_read &= stored.damage.as_deref().is_none_or(|cause| cause == NOT_FLUSHED);
                    sessions.push(stored);
                }
                Ok(None) => {
                    if let Err(error) = remove_tree(&self.sessions.join(id.to_string())) {
                        tracing::warn!(%error, "an unused layer stays");
                    }
                }
                Err(error) => {
                    tracing::warn!(%id, %error, "a stored session cannot be read; leaving it as it is");
                    all_read = false;
                }
            }
        }
        // A session that cannot be read now may need any of the lower layers at the next start.
        self.images.sweep(all_read);
        if all_read
            && self.images.is_intact()
            && let Err(error) = self.layer_store.sweep()
        {
            tracing::warn!(%error, "an unused frozen layer stays");
        }
        self.flush()?;
        Ok(sessions)
    }

    /// Loads a session that has no sandbox any more, and starts its retention if need be.
    pub fn load(&self, id: Uuid, default_retention: Duration) -> io::Result<Option<Stored>> {
        let path = self.sessions.join(id.to_string());
        let Some(mut manifest) = Manifest::read(&path)? else { return Ok(None) };
        let directory = self.directory(id);
        directory.claim();
        if manifest.retained_until.is_none() {
            manifest.retained_until =
                Some(SystemTime::now() + manifest.spec.retain.unwrap_or(default_retention));
            if let Err(error) = directory.record_again(&manifest) {
                tracing::warn!(%id, %error, "the retention will start again at the next restart");
            }
        }
        let SessionSpec { image, snapshot, .. } = Arc::make_mut(&mut manifest.spec);
        let has_image = image.iter_mut().chain(snapshot).all(|source| source.pin(&self.images));
        let mounts = manifest.spec.mounts.iter().enumerate();
        let layers = mounts.map(|(index, mount)| {
            mount.persist.then(|| Layer::open(directory.layer(index), &self.layer_store)).transpose()
        });
        let (layers, damage) = match layers.collect::<io::Result<Vec<_>>>() {
            _ if !manifest.is_of_this_boot() && !path.join(FLUSHED).exists() => {
                (Vec::new(), Some(NOT_FLUSHED.into()))
            }
            _ if !has_image => {
                (Vec::new(), Some("the image or snapshot under them is missing from the store".into()))
            }
            Ok(layers) => (layers, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        Ok(Some(Stored { id, manifest, directory, layers, damage }))
    }

    /// Makes every session of this boot survive a reboot. None of them may be running.
    pub fn flush(&self) -> io::Result<()> {
        let is_pending = |path: &PathBuf| {
            !path.join(FLUSHED).exists()
                && matches!(Manifest::read(path), Ok(Some(manifest)) if manifest.is_of_this_boot())
        };
        let pending: Vec<_> =
            self.ids()?.iter().map(|id| self.sessions.join(id.to_string())).filter(is_pending).collect();
        if !pending.is_empty() {
            rustix::fs::syncfs(&self.disk.file)?;
            // On a full disk these fail, and the sessions are still good until the next boot.
            for path in &pending {
                let _ = File::create(path.join(FLUSHED));
            }
            rustix::fs::syncfs(&self.disk.file)?;
        }
        Ok(())
    }
}

/// Without a runtime the layer stays, and the next start removes it.
fn spawn_removal(removal: Box<dyn FnOnce() + Send>) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn_blocking(removal);
    }
}
