//! What a session stands on, and how exclusive work replaces it.

use std::io;
use std::sync::{Arc, Weak};

use execd_bwrap::Sandbox;
use execd_layers::{Handover, Layer};
use execd_shell::Launcher;
use tokio::task::block_in_place;

use super::Session;
use super::actor::Message;
use super::admission::Admission;
use super::ending::Cause;
use crate::error::Error;
use crate::pool::Blueprint;
use crate::store::Store;

#[derive(Clone, Default)]
pub struct Footing {
    /// For each workspace, its layer if it is an overlay.
    pub layers: Vec<Option<Layer>>,
    /// For each workspace, how often its top layer has been replaced.
    pub tops: Vec<u64>,
    /// How often a top was thrown away, and not frozen.
    pub rewinds: u64,
    pub sandbox: Weak<Sandbox>,
    /// Absent for a session that was found on disk.
    pub blueprint: Option<Arc<Blueprint>>,
}

/// New layers, each with the index of its mount.
pub type Handovers = Vec<(usize, Handover)>;

impl Footing {
    pub fn new(layers: Vec<Option<Layer>>, live: Option<(&Arc<Sandbox>, &Arc<Blueprint>)>) -> Self {
        let (sandbox, blueprint) =
            live.map(|(sandbox, blueprint)| (Arc::downgrade(sandbox), blueprint.clone())).unzip();
        Self {
            tops: vec![0; layers.len()],
            layers,
            rewinds: 0,
            sandbox: sandbox.unwrap_or_default(),
            blueprint,
        }
    }

    pub fn overlays(&self) -> impl Iterator<Item = (usize, &Layer)> {
        self.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, layer.as_ref()?)))
    }

    pub fn with(&self, handovers: &[(usize, Handover)]) -> Self {
        let mut footing = self.clone();
        for (index, handover) in handovers {
            footing.layers[*index] = Some(handover.new.clone());
            footing.tops[*index] += 1;
        }
        footing
    }
}

/// Puts the old layers back. If that fails, the session writes where no diff or commit would look,
/// so it must not go on. This blocks.
pub fn revert(handovers: Handovers, sandbox: Option<&Sandbox>) {
    for (_, handover) in handovers {
        if let Err(error) = handover.revert() {
            tracing::error!(%error, "a session's layer cannot be put back");
            sandbox.inspect(|sandbox| sandbox.kill());
        }
    }
}

impl Session {
    pub(super) fn store(&self) -> io::Result<Arc<Store>> {
        self.0.shared.store().ok_or_else(|| io::Error::other("there is no state directory"))
    }

    /// Has `succeed` replace the layer of each of these mounts on disk, or none.
    pub(super) fn hand_over(
        &self,
        admission: &Admission,
        indices: Vec<usize>,
        mut succeed: impl FnMut(usize, &Layer) -> Result<Handover, Error>,
    ) -> Result<Handovers, Error> {
        let layers = indices.iter().map(|index| admission.layer(*index)).collect::<Result<Vec<_>, _>>()?;
        block_in_place(|| {
            let mut handovers = Vec::new();
            for (index, layer) in indices.into_iter().zip(layers) {
                match succeed(index, &layer) {
                    Ok(handover) => handovers.push((index, handover)),
                    Err(error) => {
                        revert(handovers, admission.sandbox.as_deref());
                        return Err(error);
                    }
                }
            }
            Ok(handovers)
        })
    }

    /// Mounts the new layers and throws the old tops away. With `kill`, every process ends first.
    pub(super) async fn mount(
        &self,
        admission: &mut Admission,
        handovers: Handovers,
        kill: bool,
    ) -> Result<(), Error> {
        let shell = admission.shell().map(|shell| shell.pid());
        if let (Some(sandbox), Some(blueprint)) = (admission.sandbox.clone(), &admission.footing.blueprint) {
            let mounts =
                handovers.iter().map(|(index, handover)| (*index, blueprint.mount(*index, &handover.new)));
            if let Err(error) = sandbox.swap(mounts.collect(), kill, shell).await {
                self.end_unless_unchanged(&sandbox, &error).await;
                block_in_place(|| revert(handovers, Some(&sandbox)));
                return Err(error.into());
            }
        }
        let footing =
            Footing { rewinds: admission.footing.rewinds + 1, ..admission.footing.with(&handovers) };
        self.refoot(admission, footing, None).await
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

    /// Tells the actor, and with it the meter and all later work.
    pub(super) async fn refoot(
        &self,
        admission: &mut Admission,
        footing: Footing,
        launcher: Option<Arc<Launcher>>,
    ) -> Result<(), Error> {
        admission.footing = Arc::new(footing.clone());
        self.ask(|reply| Message::Refoot(footing, launcher, reply)).await
    }
}
