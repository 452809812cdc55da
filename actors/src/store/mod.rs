//! The state directory. `docs/state-directory.md` gives its format. Everything here blocks.

pub mod disk;
mod reserve;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, SystemTime};

use execd_layers::{Journals, Layer, LayerStore, Time, remove_tree, usage as tree_usage};
use execd_sys::fs::removals;
use execd_sys::{IoContext, failpoint};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use self::disk::Disk;
pub use self::reserve::DiskReserve;
use crate::spec::SessionSpec;

const FORMAT_VERSION: &str = "1";
const MANIFEST: &str = "session.json";
/// Present once nothing writes to a session's layers and all of them is on disk.
const FLUSHED: &str = "flushed";
const RECORD_RETRY_DELAY: Duration = Duration::from_millis(500);

static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into());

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

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub spec: Arc<SessionSpec>,
    pub created_at: SystemTime,
    /// Later changes to the workspace are someone else's. A fork has its parent's.
    pub began: Time,
    /// Set when the session ends.
    pub retained_until: Option<SystemTime>,
    boot_id: String,
}

impl Manifest {
    pub fn new(spec: Arc<SessionSpec>) -> Self {
        Self {
            spec,
            created_at: SystemTime::now(),
            began: Time::mark(),
            retained_until: None,
            boot_id: BOOT_ID.clone(),
        }
    }

    pub fn for_fork(&self) -> Self {
        Self { created_at: SystemTime::now(), ..self.clone() }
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
    pub shelf: Arc<LayerStore>,
    pub journals: Journals,
    pub reserve: Arc<DiskReserve>,
    /// Its file is locked for as long as the daemon runs.
    disk: Arc<Disk>,
}

impl Store {
    pub fn open(root: &Path) -> Result<Self, StoreError> {
        let step = format_args!("use upper_root {root:?}");
        fs::DirBuilder::new().recursive(true).mode(0o700).create(root).context(step)?;
        let lock = File::options().create(true).append(true).open(root.join("lock")).context(step)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(StoreError::Foreign(format!(
                "another execd uses upper_root {root:?}; give this one its own"
            )));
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
        let (shelf, journals) = (
            LayerStore::open(root.join("frozen"), spawn_removal).context(step)?,
            Journals::open(root.join("journals")).context(step)?,
        );
        let sessions = root.join("sessions");
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&sessions).context(step)?;
        let disk = Disk::open_state_disk(lock).context(step)?;
        let reserve = DiskReserve::open(root.join("reserve"), disk.clone());
        Ok(Self { sessions, shelf, journals, reserve, disk })
    }

    pub fn path(&self) -> &Path {
        &self.sessions
    }

    /// The place for a new session's layers. It is made along with the first of them.
    pub fn directory(&self, id: Uuid) -> SessionDirectory {
        let path = self.sessions.join(id.to_string());
        SessionDirectory {
            path,
            keep: AtomicBool::new(false),
            removed: Some(watch::Sender::new(())),
            ample_bytes: u64::MAX.into(),
        }
    }

    fn ids(&self) -> io::Result<Vec<Uuid>> {
        let names = fs::read_dir(&self.sessions)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| name.to_str()?.parse().ok()).collect())
    }

    /// Concludes the commits that an earlier daemon left, loads its sessions, and removes the rest.
    pub fn recover(&self, default_retention: Duration) -> io::Result<Vec<Stored>> {
        if let Err(error) = self.journals.recover_all() {
            tracing::error!(%error, "an interrupted commit stays as it is, until the next commit or start");
        }
        let (mut sessions, mut all_read) = (Vec::new(), true);
        for id in self.ids()? {
            match self.load(id, default_retention) {
                Ok(Some(stored)) => {
                    all_read &= stored.damage.is_none();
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
        // One that cannot be read now may need any of the frozen layers at the next start.
        if all_read && let Err(error) = self.shelf.sweep() {
            tracing::warn!(%error, "an unused frozen layer stays");
        }
        self.flush()?;
        Ok(sessions)
    }

    /// Loads a session that has no sandbox any more, and starts its retention if need be.
    pub fn load(&self, id: Uuid, default_retention: Duration) -> io::Result<Option<Stored>> {
        let path = self.sessions.join(id.to_string());
        let Some(mut manifest) = read_manifest(&path)? else { return Ok(None) };
        let directory = self.directory(id);
        directory.claim();
        if manifest.retained_until.is_none() {
            manifest.retained_until =
                Some(SystemTime::now() + manifest.spec.retain.unwrap_or(default_retention));
            if let Err(error) = directory.record_again(&manifest) {
                tracing::warn!(%id, %error, "the retention will start again at the next restart");
            }
        }
        let mounts = manifest.spec.mounts.iter().enumerate();
        let layers = mounts.map(|(index, mount)| {
            mount.persist.then(|| Layer::open(directory.layer(index), &self.shelf)).transpose()
        });
        let (layers, damage) = match layers.collect::<io::Result<Vec<_>>>() {
            _ if manifest.boot_id != *BOOT_ID && !path.join(FLUSHED).exists() => {
                (Vec::new(), Some("the host went down before they were flushed to disk".into()))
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
                && matches!(read_manifest(path), Ok(Some(manifest)) if manifest.boot_id == *BOOT_ID)
        };
        let pending: Vec<_> =
            self.ids()?.iter().map(|id| self.sessions.join(id.to_string())).filter(is_pending).collect();
        if !pending.is_empty() {
            rustix::fs::syncfs(&self.disk.file)?;
            // On a full disk these fail, and the sessions are still good until the next boot.
            pending.iter().for_each(|path| drop(File::create(path.join(FLUSHED))));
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

fn read_manifest(directory: &Path) -> io::Result<Option<Manifest>> {
    match fs::read(directory.join(MANIFEST)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Ok(bytes) if bytes.is_empty() => Ok(None),
        read => Ok(Some(serde_json::from_slice(&read?)?)),
    }
}

/// One session's place in the store. Unless it is claimed, it is removed when dropped.
pub struct SessionDirectory {
    path: PathBuf,
    keep: AtomicBool,
    removed: Option<watch::Sender<()>>,
    /// With this much free space, no one need wait for its files to go.
    ample_bytes: AtomicU64,
}

impl SessionDirectory {
    pub fn layer(&self, index: usize) -> PathBuf {
        self.path.join(index.to_string())
    }

    /// Makes the manifest's file ahead of time, which is most of the cost of writing it.
    pub fn prepare(&self) -> io::Result<()> {
        File::create(self.path.join(MANIFEST)).map(drop).context("record the session")
    }

    /// Makes the directory a session's, to be kept.
    pub fn claim(&self) {
        self.keep.store(true, Ordering::Relaxed);
    }

    /// Writes the first manifest, unless there is one already.
    pub fn record(&self, manifest: &Manifest) -> io::Result<()> {
        let mut file = File::options().write(true).open(self.path.join(MANIFEST))?;
        if file.metadata()?.len() > 0 {
            return Ok(());
        }
        let written = file.write_all(&serde_json::to_vec(manifest)?);
        if written.is_err() {
            // Half a manifest would pass for a whole one at the next attempt.
            file.set_len(0)?;
        }
        written
    }

    /// Calls `done` after the first attempt to `record`, even if that panics. After a failure it
    /// keeps trying for as long as the session exists.
    pub fn record_in_background(
        self: Arc<Self>,
        manifest: Manifest,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        let directory = Arc::downgrade(&self);
        let attempt = move || {
            let write = || {
                failpoint::hit("manifest");
                directory.upgrade().map_or(Ok(()), |directory| directory.record(&manifest))
            };
            catch_unwind(AssertUnwindSafe(write)).unwrap_or_else(|_| Err(io::Error::other("internal error")))
        };
        spawn_blocking(move || {
            let written = attempt();
            if written.is_err() {
                tokio::spawn(async move {
                    loop {
                        tokio::time::sleep(RECORD_RETRY_DELAY).await;
                        if let Ok(Ok(())) = spawn_blocking(attempt.clone()).await {
                            return;
                        }
                    }
                });
            }
            done(written);
        });
    }

    pub fn record_again(&self, manifest: &Manifest) -> io::Result<()> {
        let draft = self.path.join(MANIFEST).with_extension("new");
        fs::write(&draft, serde_json::to_vec(manifest)?)
            .and_then(|()| fs::rename(&draft, self.path.join(MANIFEST)))
            .context("record the session")
    }

    /// Has the directory removed once its last user drops it. The future resolves when it is gone
    /// or, if its disk has `ample_bytes` free, as soon as a restart would not find the session.
    pub fn discard(&self, ample_bytes: u64) -> impl Future<Output = ()> + use<> {
        self.ample_bytes.store(ample_bytes, Ordering::Relaxed);
        self.keep.store(false, Ordering::Relaxed);
        let removed = self.removed.as_ref().map(watch::Sender::subscribe);
        async move {
            if let Some(mut removed) = removed {
                let _ = removed.changed().await;
            }
        }
    }
}

impl Drop for SessionDirectory {
    fn drop(&mut self) {
        let (Ok(runtime), false) = (tokio::runtime::Handle::try_current(), *self.keep.get_mut()) else {
            return;
        };
        let (path, mut removed) = (std::mem::take(&mut self.path), self.removed.take());
        let ample_bytes = *self.ample_bytes.get_mut();
        runtime.spawn_blocking(move || {
            // First, so that a half-removed layer is never taken for a session.
            let _ = fs::remove_file(path.join(MANIFEST));
            let mut unawaited_bytes = 0;
            if rustix::fs::statvfs(&path)
                .is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) > ample_bytes)
            {
                removed = None;
                unawaited_bytes = tree_usage(&path);
            }
            removals::count(unawaited_bytes, || LayerStore::remove_discarded(path));
            drop(removed);
        });
    }
}
