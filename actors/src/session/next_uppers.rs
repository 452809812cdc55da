//! Makes and mounts the upper layers for a session's next rollback ahead of time.
//!
//! They are made after each rollback and, once a session has been rolled back or reset, after each checkpoint.
//! Their overlays are attached nowhere, so they have cached nothing and show the workspace as it is when they
//! are used.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use execd_bwrap::Sandbox;
use execd_layers::NextUpper;
use rustix::fs::{Mode, OFlags, fsync, openat};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::block_in_place;
use uuid::Uuid;

use super::Session;
use super::checkpoints::Checkpoints;
use crate::background_drop::BackgroundDrop;
use crate::error::Error;
use crate::pool::Checkpoint;

/// Each of these overlays takes one of the daemon's fds.
static MOUNTED: Semaphore = Semaphore::const_new(256);

pub struct NextUppers {
    pub checkpoint: Uuid,
    sandbox: Weak<Sandbox>,
    overlays: BackgroundDrop<Overlays>,
    _permit: SemaphorePermit<'static>,
}

/// One of each for every overlay of the session, in their order.
#[derive(Default)]
pub struct Overlays {
    /// These come first, so that they are unmounted before their layers are removed.
    pub mounts: Vec<OwnedFd>,
    pub layers: Vec<NextUpper>,
}

impl NextUppers {
    pub fn are_in(&self, sandbox: &Arc<Sandbox>) -> bool {
        self.sandbox.as_ptr() == Arc::as_ptr(sandbox)
    }

    /// `None` if they differ from what a rollback would make now. This blocks.
    pub fn take_if_current(self) -> Option<Overlays> {
        let overlays = self.overlays.into_inner();
        let is_current =
            overlays.layers.iter().all(NextUpper::is_current) && overlays.mounts.iter().all(can_sync);
        is_current.then_some(overlays)
    }
}

/// An overlay that was mounted before a failed write to its disk fails every `fsync`. Otherwise that is free.
fn can_sync(mount: &OwnedFd) -> bool {
    openat(mount, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(fsync).is_ok()
}

impl Session {
    /// A rollback that finds none makes its own, and reports any failure.
    pub(super) async fn prepare_rollback(self, checkpoint: Arc<Checkpoint>) {
        if let Ok(Some(next)) = self.make_next_uppers(&checkpoint).await {
            let keep = |checkpoints: &mut Checkpoints| {
                checkpoints.keep_next_uppers(next);
                Ok(())
            };
            let _ = self.use_checkpoints(keep).await;
        }
    }

    async fn make_next_uppers(&self, checkpoint: &Checkpoint) -> Result<Option<NextUppers>, Error> {
        let (indices, mounts, store) = (self.overlays(None)?, self.mounts(), self.store()?);
        // A layer in memory needs no directories.
        let are_on_disk = mounts.overlays().all(|(_, layer)| layer.directory().is_some());
        let permit = u32::try_from(indices.len()).ok().and_then(|count| MOUNTED.try_acquire_many(count).ok());
        let (Some(sandbox), Some(plan), Some(permit)) =
            (mounts.sandbox.upgrade(), mounts.plan.clone(), permit)
        else {
            return Ok(None);
        };
        if !are_on_disk || self.is_disk_full() {
            return Ok(None);
        }
        drop(mounts);
        let mut overlays = BackgroundDrop::new(Overlays::default());
        for index in indices {
            let snapshot = checkpoint.layer_snapshot(index);
            let Some(next) = block_in_place(|| snapshot.next_upper(&store.layer_store))? else {
                return Ok(None);
            };
            overlays.mounts.push(sandbox.mount_detached(plan.mount(index, next.layer())).await?);
            overlays.layers.push(next);
        }
        Ok(Some(NextUppers {
            checkpoint: checkpoint.id,
            sandbox: Arc::downgrade(&sandbox),
            overlays,
            _permit: permit,
        }))
    }
}
