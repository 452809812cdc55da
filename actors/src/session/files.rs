//! Gives a file request its turn in a session, the session's view, and room under its cap.

use std::path::Path;
use std::sync::Arc;

use execd_bwrap::Access;
use execd_files::{Allowance, Area, FsTarget, LostArea, Quota, Sandboxed, TempLocation};
use execd_layers::LostWorkspace;
use execd_sys::fs::may_mount;
use execd_sys::process::Identity;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::Session;
use super::meter::Meter;
use super::mounts::SessionMounts;
use crate::error::Error;

/// A long write claims up to this much ahead, so that it seldom has to ask.
const MAX_ADVANCE_BYTES: u64 = 8 << 20;
/// Claimed once by each write: for its last block, and for directories that it brings into a layer.
const OVERHEAD_BYTES: u64 = 32 << 10;

impl Session {
    /// Waits for a turn beside runs and diffs. The turn lasts until the site is dropped.
    pub async fn files(&self) -> Result<FsTarget, Error> {
        let admission = self.share().await?;
        let view = admission.sandbox.as_ref().and_then(|sandbox| sandbox.view());
        let (Some(view), Some(plan)) = (view, admission.footing.plan.clone()) else {
            return Err(self.has_ended());
        };
        let (layout, base) = (&plan.layout, &plan.kind.base);
        let workspaces = layout.workspaces.iter().zip(&plan.persist).map(|(workspace, on_disk)| {
            let cap = Cap { meter: self.meter().clone(), on_disk: *on_disk, runtime: Handle::current() };
            (
                &workspace.path,
                (workspace.access == Access::CopyOnWrite).then(|| Box::new(cap) as Box<dyn Quota>),
            )
        });
        // The layout's binds begin with `extra_writable`, which is for the shell alone.
        let unserved =
            layout.workspaces.len()..view.mounts.len() - self.spec().binds.iter().flatten().count();
        let areas = (workspaces.chain(layout.binds.iter().map(|bind| (&bind.target, None))).enumerate())
            .filter(|(index, _)| !unserved.contains(index))
            .map(|(index, (path, quota))| Area { index, path: path.clone(), quota });

        let over = CancellationToken::new();
        let sandboxed = Sandboxed {
            areas: areas.collect(),
            view,
            private_tmp: !base.share_tmp,
            workspace: plan.workspace().into(),
            identity: Identity { mapped: base.identity.mapped || !may_mount(), ..base.identity },
            find_lost: Box::new(self.lost_areas(admission.footing.clone())),
            deleted: admission.deleted.clone(),
            turn: over.clone().drop_guard(),
        };
        // Dropping an admission can start a thread, so it stays off the request's own.
        tokio::spawn(async move {
            over.cancelled().await;
            drop(admission);
        });
        Ok(FsTarget::Session(sandboxed))
    }

    /// The request's own thread looks for them, which saves a hop to another.
    fn lost_areas(&self, footing: Arc<SessionMounts>) -> impl Fn() -> Vec<LostArea> + Send + use<> {
        let session = self.clone();
        let runtime = Handle::current();
        move || {
            let describe = |(index, lost): (usize, LostWorkspace)| {
                let layer = footing.layers[index].clone();
                let runtime = runtime.clone();
                let open_own_file = move |path: &Path| {
                    let Some(layer) = layer.clone() else { return Ok(None) };
                    let path = path.to_owned();
                    // From a task, because this thread has the session's identity, which a new one would inherit.
                    let open = async { spawn_blocking(move || layer.open_own_file(&path)).await };
                    runtime.block_on(runtime.spawn(open))??.map_err(std::io::Error::other)
                };
                LostArea {
                    cause: lost.to_string(),
                    paths: [lost.path, session.spec().mounts[index].path.clone()],
                    open_own_file: Box::new(open_own_file),
                }
            };
            footing.lost_workspaces().map(describe).collect()
        }
    }
}

/// The session's cap, as it bears on one overlay.
#[derive(Clone)]
struct Cap {
    meter: Arc<Meter>,
    on_disk: bool,
    runtime: Handle,
}

impl Quota for Cap {
    fn allowance(&self, medium: TempLocation) -> Box<dyn Allowance> {
        // A layer on disk is measured by its names, one in memory by its filesystem.
        let is_metered = medium == TempLocation::Named || medium == TempLocation::Unnamed && !self.on_disk;
        Box::new(Claim { cap: self.clone(), is_metered, held: 0, unspent: 0, spent: 0 })
    }
}

struct Claim {
    cap: Cap,
    /// Whether the meter sees the bytes as soon as they are written.
    is_metered: bool,
    /// Reserved at the meter.
    held: u64,
    unspent: u64,
    spent: u64,
}

impl Claim {
    /// Hands what has been written over to the meter.
    fn settle(&mut self) {
        let written = self.held - self.unspent;
        self.cap.meter.release(written, self.cap.on_disk);
        self.held = self.unspent;
    }
}

impl Allowance for Claim {
    fn spend(&mut self, bytes: u64) -> execd_files::Result<()> {
        let needed = (bytes + OVERHEAD_BYTES).saturating_sub(self.unspent);
        if needed > 0 {
            if self.is_metered {
                self.settle();
            }
            let (meter, advance) = (self.cap.meter.clone(), self.spent.min(MAX_ADVANCE_BYTES));
            // In a task, because this thread has the session's identity and cannot read the layers.
            let reserved = self.cap.runtime.spawn(async move { meter.reserve(needed, advance).await });
            let granted = self.cap.runtime.block_on(reserved).map_err(std::io::Error::from)?;
            let granted = granted.ok_or(execd_files::Error::OverQuota(self.cap.meter.max_bytes()))?;
            self.held += granted;
            self.unspent += granted;
        }
        self.unspent -= bytes;
        self.spent += bytes;
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle();
        self.cap.meter.release(self.held, false);
    }
}
