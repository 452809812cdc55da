//! Blocks and inodes that the state directory holds back for a full disk.
//!
//! A reset or rollback makes the new layer before it removes the old one, so that a failure loses
//! nothing. It therefore needs some space in order to free any.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use execd_layers::remove_tree;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, StatVfs, fallocate};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::disk::Disk;

const MAX_BYTES: u64 = 2 << 20;
const MAX_INODES: u64 = 64;
/// The file that holds the blocks. It is made last.
const BLOCKS: &str = "blocks";
const REFILL_TIMEOUT: Duration = Duration::from_secs(1);
const REFILL_INTERVAL: Duration = Duration::from_millis(10);

pub struct DiskReserve {
    path: PathBuf,
    disk: Arc<Disk>,
    is_held: Mutex<bool>,
}

/// The reserve takes at most an eighth of a small disk.
fn bytes_for(disk: &StatVfs) -> u64 {
    MAX_BYTES.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8)
}

/// A filesystem with no limit on inodes reports none, and so needs none.
fn inodes_for(disk: &StatVfs) -> u64 {
    MAX_INODES.min(disk.f_files / 8)
}

fn has_room(disk: &StatVfs, reserves: u64) -> bool {
    disk.f_bavail.saturating_mul(disk.f_frsize) >= reserves * bytes_for(disk)
        && disk.f_favail >= reserves * inodes_for(disk)
}

impl DiskReserve {
    /// Takes over the reserve that an earlier daemon left at `path`. This blocks.
    pub fn open(path: PathBuf, disk: Arc<Disk>) -> Arc<Self> {
        let is_held = fs::metadata(path.join(BLOCKS)).is_ok_and(|blocks| blocks.len() > 0);
        Arc::new(Self { path, disk, is_held: Mutex::new(is_held) })
    }

    /// Whether less is free than the reserve holds.
    pub fn is_disk_full(&self) -> bool {
        self.disk.status().is_some_and(|disk| !has_room(&disk, 1))
    }

    /// Whether the reserve is empty, and is not being filled or released now.
    pub fn needs_filling(&self) -> bool {
        self.is_held.try_lock().is_some_and(|is_held| !*is_held)
    }

    /// Frees the space, and returns whether there was any. This blocks.
    pub fn release(&self) -> io::Result<bool> {
        let mut is_held = self.is_held.lock();
        remove_tree(&self.path)?;
        Ok(std::mem::take(&mut *is_held))
    }

    /// Takes the space if as much again stays free. Returns whether it is held.
    pub async fn fill(self: Arc<Self>) -> bool {
        let fill = move || {
            let mut is_held = self.is_held.lock();
            if !*is_held && let Some(disk) = self.disk.status().filter(|disk| has_room(disk, 2)) {
                let allocated = self.allocate(&disk);
                if let Err(error) = &allocated {
                    tracing::warn!(%error, "no disk space is held back for reset and rollback");
                }
                // Only a lack of space is worth another attempt.
                *is_held = !allocated.is_err_and(|error| error.kind() == io::ErrorKind::StorageFull);
            }
            *is_held
        };
        spawn_blocking(fill).await.unwrap_or(false)
    }

    /// Waits a moment for the old layers' removal to make room, and fills the reserve from it.
    pub async fn refill(self: Arc<Self>) {
        let filled = async {
            while !self.clone().fill().await {
                sleep(REFILL_INTERVAL).await;
            }
        };
        let _ = timeout(REFILL_TIMEOUT, filled).await;
    }

    fn allocate(&self, disk: &StatVfs) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        // The directory and the file of blocks take two of the inodes.
        for name in 2..inodes_for(disk) {
            File::create(self.path.join(name.to_string()))?;
        }
        let blocks = File::create(self.path.join(BLOCKS))?;
        Ok(fallocate(blocks, FallocateFlags::empty(), 0, bytes_for(disk).max(1))?)
    }
}
