//! Gives a file request its admission to a session, the session's view, and room under its cap.

use std::path::Path;
use std::sync::Arc;

use execd_bwrap::Root;
use execd_files::{Allowance, Area, FsTarget, LostArea, Quota, Sandboxed, TempLocation};
use execd_layers::LostWorkspace;
use execd_sys::fs::may_mount;
use execd_sys::process::{Identity, SubordinateIds};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::Session;
use super::meter::Meter;
use super::mounts::SessionMounts;
use crate::error::Error;

/// A long write reserves up to this much ahead, so that it seldom has to ask.
const MAX_ADVANCE_BYTES: u64 = 8 << 20;
/// Reserved once by each write: for its last block, and for directories that it brings into a layer.
const OVERHEAD_BYTES: u64 = 32 << 10;

impl Session {
    /// Waits for admission beside runs and diffs. It lasts until the target is dropped.
    pub async fn files(&self) -> Result<FsTarget, Error> {
        let admission = self.share().await?;
        let view = admission.sandbox.as_ref().map(|sandbox| sandbox.view()).transpose()?;
        let (Some(view), Some(plan)) = (view, admission.mounts.plan.clone()) else {
            return Err(self.has_ended());
        };
        let layout = &plan.layout;
        let sandbox_config = &plan.key.sandbox_config;
        let workspaces = layout.workspaces.iter().zip(&plan.persist).map(|(workspace, on_disk)| {
            let cap = Cap { meter: self.meter().clone(), on_disk: *on_disk, runtime: Handle::current() };
            (&workspace.path, workspace.access.is_overlay().then(|| Box::new(cap) as Box<dyn Quota>))
        });
        let workspaces = workspaces.map(Some);
        let binds = (layout.binds.iter().zip(self.spec().host_binds()))
            .map(|(bind, (_, is_served))| is_served.then_some((&bind.target, None)));
        // The view has one mount for each workspace, and then one for each bind.
        let areas = workspaces.chain(binds).enumerate().filter_map(|(index, served)| {
            served.map(|(path, quota)| Area { index, path: path.clone(), quota })
        });

        let finished = CancellationToken::new();
        let subordinate_ids =
            SubordinateIds::get().filter(|_| sandbox_config.container && !sandbox_config.identity.mapped);
        let sandboxed = Sandboxed {
            areas: areas.collect(),
            view,
            private_tmp: !sandbox_config.share_tmp && sandbox_config.root == Root::Host,
            has_own_accounts: sandbox_config.root == Root::Image,
            workspace: plan.workspace().into(),
            identity: Identity {
                mapped: sandbox_config.identity.mapped || !may_mount() && subordinate_ids.is_none(),
                ..sandbox_config.identity
            },
            groups: sandbox_config.groups.clone(),
            subordinate_ids,
            variables: None,
            find_lost: Box::new(self.lost_areas(admission.mounts.clone())),
            cancel: admission.cancel.token().clone(),
            finished: finished.clone().drop_guard(),
        };
        // Dropping an admission can start a thread, so it stays off the request's own.
        tokio::spawn(async move {
            finished.cancelled().await;
            drop(admission);
        });
        Ok(FsTarget::Session(sandboxed))
    }

    /// Returns a function that finds the lost workspaces. The request's own thread calls it, which saves a thread hop.
    fn lost_areas(&self, mounts: Arc<SessionMounts>) -> impl Fn() -> Vec<LostArea> + Send + use<> {
        let session = self.clone();
        let runtime = Handle::current();
        move || {
            let describe = |(index, lost): (usize, LostWorkspace)| {
                let layer = mounts.layers[index].clone();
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
            mounts.lost_workspaces().map(describe).collect()
        }
    }
}

/// The session's cap, for writes to one overlay.
#[derive(Clone)]
struct Cap {
    meter: Arc<Meter>,
    on_disk: bool,
    runtime: Handle,
}

impl Quota for Cap {
    fn allowance(&self, location: TempLocation) -> Box<dyn Allowance> {
        // A layer on disk is measured by its names, one in memory by its filesystem.
        let is_metered =
            location == TempLocation::Named || location == TempLocation::Unnamed && !self.on_disk;
        Box::new(CapAllowance { cap: self.clone(), is_metered, held: 0, unspent: 0, spent: 0 })
    }
}

struct CapAllowance {
    cap: Cap,
    /// Whether the meter sees the bytes as soon as they are written.
    is_metered: bool,
    /// Reserved at the meter.
    held: u64,
    unspent: u64,
    spent: u64,
}

impl CapAllowance {
    /// Hands what has been written over to the meter.
    fn release_written(&mut self) {
        let written = self.held - self.unspent;
        self.cap.meter.release(written, self.cap.on_disk);
        self.held = self.unspent;
    }
}

impl Allowance for CapAllowance {
    fn spend(&mut self, bytes: u64) -> execd_files::Result<()> {
        let needed = (bytes + OVERHEAD_BYTES).saturating_sub(self.unspent);
        if needed > 0 {
            if self.is_metered {
                self.release_written();
            }
            let meter = self.cap.meter.clone();
            let advance = self.spent.min(MAX_ADVANCE_BYTES);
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

impl Drop for CapAllowance {
    fn drop(&mut self) {
        self.release_written();
        self.cap.meter.release(self.held, false);
    }
}
