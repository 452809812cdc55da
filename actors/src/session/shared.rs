//! The state that all sessions share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use execd_budget::Counter;
use execd_bwrap::Host;
use execd_conf::LiveSettings;

use super::registry::SessionRegistry;
use super::workspace_locks::WorkspaceLocks;
use crate::error::Error;
use crate::store::{Store, StoreSlot};
use crate::supervisor::Supervisor;

/// What every session and housekeeping actor can reach.
pub struct Shared {
    pub settings: LiveSettings,
    pub supervisor: Supervisor,
    pub registry: SessionRegistry,
    pub host: Arc<Host>,
    pub store_slot: StoreSlot,
    pub commits: WorkspaceLocks,
    /// The size of all layers on disk, as last measured.
    pub stored_bytes: AtomicU64,
    /// One for each client that follows a session's files.
    pub watches: Counter,
}

impl Shared {
    /// Absent while the state directory cannot be used.
    pub fn store(&self) -> Option<Arc<Store>> {
        self.store_slot.get().cloned()
    }

    /// The size of all lower layers, each counted once.
    pub fn lower_bytes(&self) -> u64 {
        self.store_slot.get().map_or(0, |store| store.layer_store.bytes())
    }

    /// Refuses if the stored layers have reached their total.
    pub fn check_room(&self) -> Result<(), Error> {
        let total = self.settings.get().upper_total_max_bytes.ceiling();
        if self.stored_bytes.load(Ordering::Relaxed) >= total {
            return Err(Error::TooMany(format!(
                "the stored layers have reached upper_total_max_bytes ({total})"
            )));
        }
        Ok(())
    }

    /// Where long logs go.
    pub fn spill_directory(&self) -> PathBuf {
        self.store_slot.get().map_or_else(std::env::temp_dir, |store| store.path().into())
    }
}
