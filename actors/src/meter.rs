//! Measures one session's layers against its cap.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use execd_bwrap::Sandbox;
use execd_bwrap::layer::Layer;
use rustix::fs::{StatVfs, fstatvfs, statvfs};
use tokio::task::spawn_blocking;

pub struct Meter {
    on_disk: Vec<Layer>,
    /// Indices of the sandbox's mounts.
    in_memory: Vec<usize>,
    sandbox: Weak<Sandbox>,
    max_bytes: AtomicU64,
    /// As of the last scan: the layers' size on disk, and how full that disk was.
    scanned_bytes: AtomicU64,
    disk_used_then: AtomicU64,
    /// Promised to file requests, and not yet visible to a scan.
    reserved: AtomicU64,
}

fn used(filesystem: StatVfs) -> u64 {
    filesystem.f_blocks.saturating_sub(filesystem.f_bfree) * filesystem.f_frsize
}

impl Meter {
    pub fn new(
        layers: &[Option<Layer>],
        in_memory: Vec<usize>,
        sandbox: Weak<Sandbox>,
        max_bytes: u64,
    ) -> Self {
        let on_disk = layers.iter().flatten().cloned().collect();
        let mut meter = Self {
            on_disk,
            in_memory,
            sandbox,
            max_bytes: max_bytes.into(),
            scanned_bytes: 0.into(),
            disk_used_then: 0.into(),
            reserved: 0.into(),
        };
        meter.disk_used_then = meter.disk_used().into();
        meter
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes.load(Relaxed)
    }

    /// Makes room for what the daemon itself has put in the layers.
    pub fn raise_cap(&self, bytes: u64) {
        self.max_bytes.store(self.max_bytes().saturating_add(bytes), Relaxed);
    }

    pub fn has_layers(&self) -> bool {
        !self.on_disk.is_empty() || !self.in_memory.is_empty()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.scanned_bytes.load(Relaxed)
    }

    // These two read counters that a local filesystem keeps in memory, so they do not block.
    fn disk_used(&self) -> u64 {
        self.on_disk.first().and_then(|layer| statvfs(&layer.directory).ok()).map_or(0, used)
    }

    pub fn memory_used(&self) -> u64 {
        let Some(view) = self.sandbox.upgrade().and_then(|sandbox| sandbox.view()) else { return 0 };
        self.in_memory.iter().flat_map(|index| fstatvfs(&view.mounts[*index])).map(used).sum()
    }

    /// A quick guess that charges the session for all growth of the disk since the last scan. It
    /// is too low only if something else was deleted meanwhile.
    pub fn estimate(&self) -> u64 {
        self.stored_bytes()
            + self.disk_used().saturating_sub(self.disk_used_then.load(Relaxed))
            + self.memory_used()
    }

    /// The layers' true size. This walks them.
    pub async fn scan(self: &Arc<Self>) -> u64 {
        if !self.on_disk.is_empty() {
            let meter = self.clone();
            let walk = spawn_blocking(move || {
                let disk_used = meter.disk_used();
                meter.scanned_bytes.store(meter.on_disk.iter().map(Layer::usage).sum(), Relaxed);
                meter.disk_used_then.store(disk_used, Relaxed);
            });
            drop(walk.await);
        }
        self.stored_bytes() + self.memory_used()
    }

    /// Scans only if the estimate gives cause.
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
            self.scanned_bytes.fetch_add(bytes, Relaxed);
        }
        self.reserved.fetch_sub(bytes, Relaxed);
    }

    /// Whether any process but the idle shell could be writing.
    pub async fn has_writers(&self) -> bool {
        match self.sandbox.upgrade() {
            Some(sandbox) => sandbox.census().await.is_ok_and(|count| count > 1),
            None => false,
        }
    }
}
