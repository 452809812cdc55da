//! The session's current layers and sandbox. Checkpoint, commit, rollback and reset swap them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use execd_bwrap::Sandbox;
use execd_layers::{Layer, LayerSwap};
use execd_shell::Launcher;
use tokio::task::block_in_place;

use super::Session;
use super::admission::Admission;
use super::ending::Cause;
use super::message::Message;
use crate::error::Error;
use crate::pool::SessionPlan;
use crate::store::Store;

#[derive(Clone, Default)]
pub struct SessionMounts {
    /// For each workspace, its layer if it is an overlay.
    pub layers: Vec<Option<Layer>>,
    /// For each workspace, how often its upper layer has been replaced.
    pub upper_versions: Vec<u64>,
    /// How often upper layers were thrown away. A checkpoint keeps them, so it does not count.
    pub discarded_uppers: u64,
    pub sandbox: Weak<Sandbox>,
    /// Absent for a session that was found on disk.
    pub plan: Option<Arc<SessionPlan>>,
}

/// New layers, each with the index of its mount.
pub type LayerSwaps = Vec<(usize, LayerSwap)>;

impl SessionMounts {
    pub fn new(layers: Vec<Option<Layer>>, live: Option<(&Arc<Sandbox>, &Arc<SessionPlan>)>) -> Self {
        let (sandbox, plan) = live.map(|(sandbox, plan)| (Arc::downgrade(sandbox), plan.clone())).unzip();
        Self {
            upper_versions: vec![0; layers.len()],
            layers,
            discarded_uppers: 0,
            sandbox: sandbox.unwrap_or_default(),
            plan,
        }
    }

    pub fn overlays(&self) -> impl Iterator<Item = (usize, &Layer)> {
        self.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, layer.as_ref()?)))
    }

    /// The overlays that lie on a directory of the host, which can change under them.
    pub fn host_overlays(&self) -> impl Iterator<Item = (usize, &Layer)> {
        self.overlays().filter(|(_, layer)| !layer.is_stored())
    }

    pub fn with(&self, swaps: &[(usize, LayerSwap)]) -> Self {
        let mut mounts = self.clone();
        for (index, swap) in swaps {
            mounts.layers[*index] = Some(swap.new.clone());
            mounts.upper_versions[*index] += 1;
        }
        mounts
    }
}

/// Puts the old layers back. If that fails, the session writes where no diff or commit would look,
/// so it must not go on. This blocks.
pub fn revert(swaps: LayerSwaps, sandbox: Option<&Sandbox>) {
    for (_, swap) in swaps {
        if let Err(error) = swap.revert() {
            tracing::error!(%error, "a session's layer cannot be put back");
            sandbox.inspect(|sandbox| sandbox.kill());
        }
    }
}

impl Session {
    pub(super) fn store(&self) -> io::Result<Arc<Store>> {
        self.0.shared.store().ok_or_else(|| io::Error::other("there is no state directory"))
    }

    /// Replaces the layer of each of these mounts on disk, with `swap_one`. If one fails, the others are put back.
    pub(super) fn swap_on_disk(
        &self,
        admission: &Admission,
        indices: Vec<usize>,
        mut swap_one: impl FnMut(usize, &Layer) -> Result<LayerSwap, Error>,
    ) -> Result<LayerSwaps, Error> {
        let layers = indices.iter().map(|index| admission.layer(*index)).collect::<Result<Vec<_>, _>>()?;
        block_in_place(|| {
            let mut swaps = Vec::new();
            for (index, layer) in indices.into_iter().zip(layers) {
                match swap_one(index, &layer) {
                    Ok(swap) => swaps.push((index, swap)),
                    Err(error) => {
                        revert(swaps, admission.sandbox.as_deref());
                        return Err(error);
                    }
                }
            }
            Ok(swaps)
        })
    }

    /// Mounts the new layers, or attaches their `overlays` if they have been mounted. With `kill`, every process
    /// ends first. Dropping the result throws the old upper layers away.
    pub(super) async fn mount(
        &self,
        admission: &mut Admission,
        swaps: LayerSwaps,
        overlays: Vec<OwnedFd>,
        kill: bool,
    ) -> Result<LayerSwaps, Error> {
        let shell = admission.shell().map(|shell| shell.pid());
        if let (Some(sandbox), Some(plan)) = (admission.sandbox.clone(), &admission.mounts.plan) {
            let new_mounts = swaps.iter().map(|(index, swap)| (*index, plan.mount(*index, &swap.new)));
            if let Err(error) = sandbox.swap(new_mounts.collect(), overlays, kill, shell).await {
                self.end_unless_unchanged(&sandbox, &error).await;
                block_in_place(|| revert(swaps, Some(&sandbox)));
                return Err(error.into());
            }
        }
        let mounts = SessionMounts {
            discarded_uppers: admission.mounts.discarded_uppers + 1,
            ..admission.mounts.with(&swaps)
        };
        self.set_mounts(admission, mounts, None).await.map(|()| swaps)
    }

    /// Ends the session, unless the remount that failed is known to have changed nothing. Call it
    /// before putting the old layers back: a sandbox that has mounted the new ones would go on
    /// writing where no diff or commit looks.
    pub(super) async fn end_unless_unchanged(&self, sandbox: &Sandbox, error: &io::Error) {
        if execd_sys::mounts_unchanged(error) {
            return;
        }
        // If init has ended, its own error is the better cause.
        let cause = if sandbox.is_alive() {
            tracing::warn!(id = %self.id(), %error, "a remount failed");
            Cause::RemountFailed
        } else {
            Cause::Crashed
        };
        let _ = self.end(cause).await;
    }

    /// Gives the new mounts to the actor, from which the meter and all later work get them.
    pub(super) async fn set_mounts(
        &self,
        admission: &mut Admission,
        mounts: SessionMounts,
        launcher: Option<Arc<Launcher>>,
    ) -> Result<(), Error> {
        admission.mounts = Arc::new(mounts.clone());
        self.ask(|reply| Message::SetMounts(mounts, launcher, reply)).await
    }
}
