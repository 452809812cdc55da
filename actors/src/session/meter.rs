//! Measures one session's layers against its cap.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use execd_layers::Layer;
use execd_sys::failpoint;
use execd_sys::fs::removals;
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{StatVfs, fstatvfs};
use tokio::sync::watch;
use tokio::task::{JoinError, spawn_blocking};

use super::Summary;
use super::mounts::SessionMounts;
use crate::store::disk;

pub struct Meter {
    summary: watch::Receiver<Summary>,
    max_bytes: AtomicU64,
    stored: Mutex<UpperBytes>,
    /// The `disk_level` at the last scan.
    disk_baseline: AtomicU64,
    /// Promised to file requests, and not yet visible to a scan.
    reserved: AtomicU64,
    /// The session's `activity` when it was last found with no process but its idle shell.
    idle_at: AtomicU64,
    last_memory_used: AtomicU64,
}

/// The upper layers' size on disk.
#[derive(Default)]
struct UpperBytes {
    bytes: u64,
    /// The sum over all sessions, which follows each change.
    total: Option<Arc<AtomicU64>>,
}

impl UpperBytes {
    fn set(&mut self, bytes: u64) {
        if let Some(total) = &self.total {
            // The addition wraps too, so this also subtracts.
            total.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        }
        self.bytes = bytes;
    }

    fn add(&mut self, bytes: u64) {
        self.set(self.bytes + bytes);
    }
}

fn used(filesystem: StatVfs) -> u64 {
    filesystem.f_blocks.saturating_sub(filesystem.f_bfree) * filesystem.f_frsize
}

impl Meter {
    pub fn new(summary: watch::Receiver<Summary>, max_bytes: u64) -> Self {
        let mut meter = Self {
            summary,
            max_bytes: max_bytes.into(),
            stored: Mutex::default(),
            disk_baseline: 0.into(),
            reserved: 0.into(),
            idle_at: 0.into(),
            last_memory_used: 0.into(),
        };
        meter.disk_baseline = meter.disk_level().into();
        meter
    }

    fn mounts(&self) -> Arc<SessionMounts> {
        self.summary.borrow().mounts.clone()
    }

    /// The size of all lower layers that the session or its checkpoints use.
    pub fn lower_bytes(&self) -> u64 {
        self.summary.borrow().lower_bytes
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes.load(Relaxed)
    }

    /// Makes room for what the daemon itself has put in the layers.
    pub fn raise_cap(&self, bytes: u64) {
        self.max_bytes.store(self.max_bytes().saturating_add(bytes), Relaxed);
        // No scan follows a commit of an ended session.
        self.stored().add(bytes);
    }

    pub fn has_layers(&self) -> bool {
        self.summary.borrow().mounts.overlays().next().is_some() || self.discarded_layers().is_some()
    }

    /// No tmpfs bounds these, so all of them count against the cap, the home's too.
    fn discarded_layers(&self) -> Option<PathBuf> {
        self.mounts().sandbox.upgrade()?.discarded_layers().map(Into::into)
    }

    /// The size of the upper layers on disk.
    pub fn stored_bytes(&self) -> u64 {
        self.stored().bytes
    }

    fn stored(&self) -> MutexGuard<'_, UpperBytes> {
        self.stored.lock()
    }

    /// Counts `stored_bytes` in `total` from now on.
    pub fn add_to(&self, total: Arc<AtomicU64>) {
        let mut stored = self.stored();
        total.fetch_add(stored.bytes, Relaxed);
        stored.total = Some(total);
    }

    pub fn remove_from_total(&self) {
        let mut stored = self.stored();
        if let Some(total) = stored.total.take() {
            total.fetch_sub(stored.bytes, Relaxed);
        }
    }

    /// The disk's used bytes, plus those that background removals have freed. It is never too high.
    fn disk_level(&self) -> u64 {
        removals::ended_bytes() + self.disk_used().unwrap_or(0)
    }

    fn disk_growth(&self) -> u64 {
        let now = self.disk_used().map_or(0, |used| used + removals::begun_bytes());
        now.saturating_sub(self.disk_baseline.load(Relaxed))
    }

    fn has_layers_on_disk(&self) -> bool {
        self.summary.borrow().mounts.overlays().any(|(_, layer)| layer.directory().is_some())
            || self.discarded_layers().is_some()
    }

    fn disk_used(&self) -> Option<u64> {
        self.has_layers_on_disk().then(disk::state_disk_status)?.map(used)
    }

    /// This reads the counters of a tmpfs, so it cannot block.
    pub fn memory_used(&self) -> u64 {
        let mounts = self.mounts();
        let has_memory = mounts.overlays().any(|(_, layer)| layer.directory().is_none());
        let sandbox =
            mounts.sandbox.upgrade().filter(|sandbox| has_memory && sandbox.discarded_layers().is_none());
        let bytes = match sandbox.map(|sandbox| sandbox.view()) {
            Some(Ok(view)) => view.memory.values().flat_map(fstatvfs).map(used).sum(),
            // The daemon may be out of fds.
            Some(Err(_)) => return self.last_memory_used.load(Relaxed),
            None => 0,
        };
        self.last_memory_used.store(bytes, Relaxed);
        bytes
    }

    /// The same, but it does not open an idle session's directories again.
    pub fn recent_memory_used(&self) -> u64 {
        let may_change = !self.is_idle() || self.summary.borrow().working;
        if may_change { self.memory_used() } else { self.last_memory_used.load(Relaxed) }
    }

    /// A quick estimate that charges the session for all growth of the disk since the last scan. It
    /// is too low only if something else was deleted meanwhile.
    pub fn estimate(&self) -> u64 {
        self.lower_bytes() + self.stored_bytes() + self.disk_growth() + self.memory_used()
    }

    /// The layers' true size, or their last known size if the walk panics.
    pub async fn scan(self: &Arc<Self>) -> u64 {
        self.try_scan()
            .await
            .unwrap_or_else(|_| self.lower_bytes() + self.stored_bytes() + self.memory_used())
    }

    /// The layers' true size. This walks the upper ones.
    pub async fn try_scan(self: &Arc<Self>) -> Result<u64, JoinError> {
        // First, so that an upper layer that a checkpoint turns into a lower one does not count twice.
        let lower_bytes = self.lower_bytes();
        if self.has_layers_on_disk() {
            let meter = self.clone();
            let mounts = self.mounts();
            let walk = spawn_blocking(move || {
                failpoint::hit("walk");
                mounts.layers.iter().flatten().for_each(Layer::note_directories);
                let disk_level = meter.disk_level();
                let stored: u64 = mounts.layers.iter().flatten().map(Layer::usage).sum();
                let discarded = meter.discarded_layers().map_or(0, |path| execd_layers::usage(&path));
                meter.stored().set(stored + discarded);
                meter.disk_baseline.store(disk_level, Relaxed);
            });
            walk.await?;
        }
        // A checkpoint may have been deleted during the walk, to make room for what the walk found.
        Ok(lower_bytes.min(self.lower_bytes()) + self.stored_bytes() + self.memory_used())
    }

    /// Whether the layers exceed the cap. It scans only if the estimate does.
    pub async fn is_over(self: &Arc<Self>) -> bool {
        self.estimate() > self.max_bytes() && self.scan().await > self.max_bytes()
    }

    /// Sets `needed` bytes aside if they fit under the cap, and up to `advance` more if there is
    /// plenty of room. Returns how many.
    pub async fn reserve(self: &Arc<Self>, needed: u64, advance: u64) -> Option<u64> {
        let take = |used: u64| {
            let grant = |reserved: u64| {
                let spare = self.max_bytes().checked_sub(used + reserved + needed)?;
                Some(needed + advance.min(spare / 64))
            };
            grant(self.reserved.fetch_update(Relaxed, Relaxed, |now| Some(now + grant(now)?)).ok()?)
        };
        match take(self.estimate()) {
            None => take(self.scan().await),
            granted => granted,
        }
    }

    /// Ends a reservation. Bytes that went to disk count as stored until the next scan.
    pub fn release(&self, bytes: u64, went_to_disk: bool) {
        if went_to_disk {
            self.stored().add(bytes);
        }
        self.reserved.fetch_sub(bytes, Relaxed);
    }

    /// Notes that only the idle shell was left when the session's `activity` had this value.
    pub fn note_idle(&self, activity: u64) {
        self.idle_at.store(activity, Relaxed);
    }

    /// Whether the session is known to have no process but its idle shell. This asks nothing of its sandbox.
    pub fn is_idle(&self) -> bool {
        self.summary.borrow().activity == self.idle_at.load(Relaxed)
    }

    /// Whether any process but the idle shell could be writing.
    pub async fn has_writers(&self) -> bool {
        match self.mounts().sandbox.upgrade() {
            Some(sandbox) => sandbox.process_count(None).await.is_ok_and(|count| count > 1),
            None => false,
        }
    }
}
