//! Rollback and reset, which stop the session's work and replace its upper layers.

use std::sync::Arc;
use std::time::Duration;

use execd_layers::{Layer, LayerSnapshot};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::Session;
use super::admission::{Admission, Work};
use super::mounts::SessionMounts;
use super::next_uppers::Overlays;
use crate::background_drop::BackgroundDrop;
use crate::error::Error;
use crate::pool::{Checkpoint, ReadySandbox, SessionPlan};
use crate::spawn_on_drop::SpawnOnDrop;
use crate::store::DiskReserve;

/// How long a reset waits for the old processes to go.
const RESET_TIMEOUT: Duration = Duration::from_secs(2);

impl Session {
    /// Ends every process, and goes back to the files and the shell state of a checkpoint. It answers as soon
    /// as the files are right: the new shell starts before the next work is admitted.
    pub async fn roll_back(&self, checkpoint_id: String) -> Result<(), Error> {
        let session = self.clone();
        let roll_back = async move {
            let checkpoint = session.find_checkpoint(&checkpoint_id).await?;
            // First, so that a refusal stops nothing.
            let host = &session.0.shared.host;
            host.inspect(|_| checkpoint.layer_snapshots.iter().flatten().try_for_each(LayerSnapshot::check))?;
            session.go_back_to(checkpoint).await
        };
        self.run_operation("rollback", roll_back).await.map(drop)
    }

    /// Returns the work that is to follow the reply.
    async fn go_back_to(&self, checkpoint: Arc<Checkpoint>) -> Result<Option<SpawnOnDrop>, Error> {
        let store = self.store()?;
        let mut admission = self.preempt().await?;
        let id = checkpoint.id;
        let next = self.use_checkpoints(move |checkpoints| Ok(checkpoints.take_next_uppers(id))).await?;
        let was_disk_full = self.is_disk_full();
        let reserve = if was_disk_full { self.release_disk_reserve(&mut admission).await? } else { None };
        let sandbox = admission.sandbox.clone().expect("preemptive work has a sandbox");
        let next = next.and_then(|next| block_in_place(|| next.take_if_current()));
        let mut next = BackgroundDrop::new(next.unwrap_or_default());
        let mut next_layers = std::mem::take(&mut next.layers).into_iter();
        let swap_one = |index: usize, layer: &Layer| {
            Ok(layer.roll_back(checkpoint.layer_snapshot(index), next_layers.next(), &store.layer_store)?)
        };
        let swaps = self.swap_on_disk(&admission, self.overlays(None)?, swap_one)?;
        let old_view = BackgroundDrop::new(sandbox.view().ok());
        let Overlays { mounts, .. } = next.into_inner();
        let old_layers = self.mount(&mut admission, swaps, mounts, true).await?;
        // The reserve needs the room that the old layers take. Otherwise the new shell is more urgent.
        let replaced = reserve.is_none().then_some((old_view, old_layers));
        let session = self.clone();
        let rest = SpawnOnDrop::after_reply(async move {
            let is_lazy = admission.mounts.plan.as_ref().is_some_and(|plan| plan.lazy_shell);
            let lease = admission.lease.as_mut().expect("preemptive work has the shell");
            lease.replace(None, checkpoint.saved_state.clone());
            if !was_disk_full {
                tokio::spawn(session.prepare_rollback(checkpoint));
            }
            if !is_lazy {
                // If it does not start now, the next run tries again and says why.
                let _ = lease.ready_shell().await;
            }
            drop((admission, replaced));
        });
        let Some(reserve) = reserve else { return Ok(Some(rest)) };
        drop(rest);
        reserve.refill().await;
        Ok(None)
    }

    /// Stops the session's runs and transfers, and waits until nothing else is admitted.
    pub(crate) async fn preempt(&self) -> Result<Admission, Error> {
        self.exclude(Work::Preemptive).await
    }

    /// Whether the session's layers lie on a disk that may have no room for new ones.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.spec().persists() && self.store().is_ok_and(|store| store.reserve.is_disk_full())
    }

    /// Makes room for new layers. Returns the reserve if it was held, for the caller to refill.
    pub(crate) async fn release_disk_reserve(
        &self,
        admission: &mut Admission,
    ) -> Result<Option<Arc<DiskReserve>>, Error> {
        // The processes end first, since the one that filled the disk would take this space too.
        self.mount(admission, Vec::new(), Vec::new(), true).await?;
        admission.lease.as_mut().expect("preemptive work has the shell").discard_shell();
        let reserve = self.store()?.reserve.clone();
        Ok(block_in_place(|| reserve.release())?.then_some(reserve))
    }

    /// Moves the session into a new sandbox, whose layers take the place of its own.
    pub(crate) async fn renew(
        &self,
        mut admission: Admission,
        plan: Arc<SessionPlan>,
        mut built: ReadySandbox,
    ) -> Result<(), Error> {
        if let Some(network) = &self.0.network {
            super::network::attach(network, &mut built).await?;
        }
        let ReadySandbox { launcher, shell, saved_state, directory, mut layers, .. } = built;
        let swap_one = move |index: usize, layer: &Layer| {
            Ok(layer.replace_with(layers[index].take().expect("each overlay has a layer"))?)
        };
        let swaps = self.swap_on_disk(&admission, self.overlays(None)?, swap_one)?;
        let sandbox = launcher.executor().clone();
        let mounts = SessionMounts {
            discarded_uppers: admission.mounts.discarded_uppers + 1,
            sandbox: Arc::downgrade(&sandbox),
            plan: Some(plan),
            ..admission.mounts.with(&swaps)
        };
        execd_audit::label(self.id(), || Ok((sandbox.init_pid()?, sandbox.gone())));
        self.set_mounts(&mut admission, mounts, Some(launcher)).await?;

        let old = admission.sandbox.replace(sandbox).expect("preemptive work has a sandbox");
        let mut lease = admission.lease.take().expect("preemptive work has the shell");
        lease.replace(shell, saved_state);
        let _ = tokio::join!(timeout(RESET_TIMEOUT, old.gone()), lease.save_and_give_back());
        // The swap has put the old layers in this directory, which is removed when it is dropped.
        drop(directory);
        Ok(())
    }
}
