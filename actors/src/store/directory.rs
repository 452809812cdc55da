//! One session's directory in the store: writing its manifest, and removing it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use execd_layers::{LayerStore, usage as tree_usage};
use execd_sys::fs::removals;
use execd_sys::{IoContext, failpoint};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::manifest::{MANIFEST, Manifest};

const RECORD_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Unless it is claimed, the directory is removed when this is dropped.
pub struct SessionDirectory {
    path: PathBuf,
    keep: AtomicBool,
    is_recorded: AtomicBool,
    /// Dropped to tell `discard` that it need wait no longer.
    removed: Option<watch::Sender<()>>,
    /// Whether its removal will free space while no one waits for that.
    is_unawaited: AtomicBool,
}

impl SessionDirectory {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            keep: AtomicBool::new(false),
            is_recorded: false.into(),
            removed: Some(watch::Sender::new(())),
            is_unawaited: false.into(),
        }
    }

    pub fn layer(&self, index: usize) -> PathBuf {
        self.path.join(index.to_string())
    }

    /// Gives it to the session with this id.
    pub fn rename(&mut self, id: Uuid) -> io::Result<()> {
        let path = self.path.with_file_name(id.to_string());
        fs::rename(&self.path, &path).context("name the session's directory")?;
        self.path = path;
        Ok(())
    }

    /// Makes the manifest's file, which is most of the cost of writing it, and writes a `manifest` that is known already.
    pub fn prepare(&self, manifest: Option<&Manifest>) -> io::Result<()> {
        let file = File::create(self.path.join(MANIFEST)).context("record the session")?;
        manifest.map_or(Ok(()), |manifest| self.write_first(file, manifest)).context("record the session")
    }

    pub fn is_recorded(&self) -> bool {
        self.is_recorded.load(Ordering::Relaxed)
    }

    /// Keeps the directory when this is dropped.
    pub fn claim(&self) {
        self.keep.store(true, Ordering::Relaxed);
    }

    /// Writes the first manifest, unless there is one already.
    fn record(&self, manifest: &Manifest) -> io::Result<()> {
        let file = File::options().write(true).open(self.path.join(MANIFEST))?;
        if file.metadata()?.len() > 0 { Ok(()) } else { self.write_first(file, manifest) }
    }

    fn write_first(&self, mut file: File, manifest: &Manifest) -> io::Result<()> {
        let written = file.write_all(&serde_json::to_vec(manifest)?);
        if written.is_err() {
            // Half a manifest would pass for a whole one at the next attempt.
            file.set_len(0)?;
        }
        self.is_recorded.store(written.is_ok(), Ordering::Relaxed);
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

    /// Keeps a restart from finding the session. Returns whether that is done and its disk has more than
    /// `ample_bytes` free, so that no one need wait for its files to go. This blocks.
    pub fn forget(&self, ample_bytes: u64) -> bool {
        let is_unawaited = fs::remove_file(self.path.join(MANIFEST)).is_ok()
            && rustix::fs::statvfs(&self.path)
                .is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) > ample_bytes);
        self.is_unawaited.store(is_unawaited, Ordering::Relaxed);
        is_unawaited
    }

    /// Has the directory removed once its last user drops it. The future resolves when it is gone
    /// or, if `forget` has returned true, when it is dropped.
    pub fn discard(&self) -> impl Future<Output = ()> + use<> {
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
        if *self.keep.get_mut() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let path = std::mem::take(&mut self.path);
        let is_unawaited = *self.is_unawaited.get_mut();
        let removed = self.removed.take().filter(|_| !is_unawaited);
        runtime.spawn_blocking(move || {
            // First, so that a half-removed layer is never taken for a session.
            let _ = fs::remove_file(path.join(MANIFEST));
            let unawaited_bytes = if is_unawaited { tree_usage(&path) } else { 0 };
            removals::count(unawaited_bytes, || LayerStore::remove_discarded(path));
            drop(removed);
        });
    }
}
