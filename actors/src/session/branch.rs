//! Checkpoint, rollback and reset. Each has the session to itself, and answers as soon as the files
//! are right: the shell catches up before the next work is admitted.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_budget::{Exceeded, SHELL_STATE};
use execd_bwrap::Sandbox;
use execd_layers::{Layer, LayerSnapshot, MountContext, SnapshotSpace};
use execd_shell::SavedState;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::task::block_in_place;
use tokio::time::timeout;
use uuid::Uuid;

use super::Session;
use super::admission::{Admission, Work};
use super::mounts::{SessionMounts, revert};
use crate::error::Error;
use crate::pool::{Checkpoint, ReadySandbox, SessionPlan};
use crate::store::DiskReserve;

/// How long a reset waits for the old processes to go.
const RESET_TIMEOUT: Duration = Duration::from_secs(2);
/// A saved state up to this size is ordinary, and is not what has used up `SHELL_STATE`.
const SMALL_STATE_BYTES: usize = 16 << 10;

/// Why a checkpoint is taken.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// It is listed among the session's.
    Checkpoint,
    /// It lasts only as long as the forks need it.
    Fork,
    /// It outlasts the session, so its copies count against the daemon's total, not the session's cap.
    Snapshot,
}

/// Work that must not delay a reply. The task that sends the reply drops this, and the runtime then starts the
/// work on the same thread, after that task's turn. If the client has left, it starts all the same.
struct SpawnOnDrop(Option<BoxFuture<'static, ()>>);

impl SpawnOnDrop {
    fn new(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Some(Box::pin(work)))
    }
}

impl Drop for SpawnOnDrop {
    fn drop(&mut self) {
        if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(work);
        }
    }
}

impl Session {
    pub async fn checkpoint(&self) -> Result<Arc<Checkpoint>, Error> {
        let session = self.clone();
        self.run_operation("checkpoint", async move { session.capture(Purpose::Checkpoint).await }).await
    }

    pub(crate) async fn capture(&self, purpose: Purpose) -> Result<Arc<Checkpoint>, Error> {
        let listed = purpose == Purpose::Checkpoint;
        self.0.shared.check_room()?;
        let mut admission = self.exclude(Work::Exclusive).await?;
        let limit = self.0.shared.settings.get().max_checkpoints;
        if self.use_checkpoints(|checkpoints| Ok(checkpoints.count())).await? >= limit && listed {
            return Err(Error::TooMany(format!("max_checkpoints ({limit}) is reached; delete one first")));
        }
        let (Some(sandbox), Some(lease)) = (admission.sandbox.clone(), &admission.lease) else {
            return Err(self.has_ended());
        };
        // A fork shares its parent's saved state, and `max_sessions` bounds the forks.
        if listed {
            check_room_for(lease.saved_state())?;
        }
        let saved_state = lease.saved_state().cloned();
        let keep = async |snapshots| {
            let checkpoint = Arc::new(Checkpoint {
                id: Uuid::new_v4(),
                created_at: SystemTime::now(),
                layer_snapshots: snapshots,
                saved_state,
            });
            let kept = Some(checkpoint.clone()).filter(|_| listed);
            self.use_checkpoints(|checkpoints| Ok(kept.map(|kept| checkpoints.add(kept))))
                .await
                .map(|_| checkpoint)
        };
        let ready = self.ready_snapshots(&admission)?;
        if admission.mounts.overlays().all(|(index, _)| ready[index].is_some()) {
            return keep(ready).await;
        }
        if let Some(shell) = admission.shell() {
            shell.step_out().await;
        }
        let kept = match self.take_snapshots(&mut admission, &sandbox, ready, purpose).await {
            Ok(snapshots) => keep(snapshots).await,
            Err(error) => Err(error),
        };
        tokio::spawn(admission.resume());
        kept
    }

    /// Snapshots that need no pause: one for each overlay whose upper layer is empty.
    fn ready_snapshots(&self, admission: &Admission) -> std::io::Result<Vec<Option<LayerSnapshot>>> {
        let store = self.store()?;
        let snapshot_of = |layer: &Option<Layer>| {
            layer.as_ref().map_or(Ok(None), |layer| layer.snapshot_if_unchanged(&store.layer_store))
        };
        block_in_place(|| admission.mounts.layers.iter().map(snapshot_of).collect())
    }

    async fn take_snapshots(
        &self,
        admission: &mut Admission,
        sandbox: &Arc<Sandbox>,
        mut snapshots: Vec<Option<LayerSnapshot>>,
        purpose: Purpose,
    ) -> Result<Vec<Option<LayerSnapshot>>, Error> {
        let indices = self.overlays(None)?;
        let is_in_use = pause_and_list_users(admission, sandbox, &indices).await?;
        if snapshots.iter().any(Option::is_some) {
            // Processes ran until the pause, so the earlier ones may be out of date.
            snapshots = self.ready_snapshots(admission)?;
        }
        for index in indices {
            if snapshots[index].is_none() && !is_in_use {
                snapshots[index] = self.rotate_upper(admission, sandbox, index).await?;
            }
            if snapshots[index].is_none() {
                snapshots[index] = Some(self.copy(admission.layer(index)?, purpose).await?);
            }
        }
        Ok(snapshots)
    }

    /// Turns the upper layer into a lower one, and mounts an empty upper over it.
    /// `None` means that it must be copied instead.
    async fn rotate_upper(
        &self,
        admission: &mut Admission,
        sandbox: &Arc<Sandbox>,
        index: usize,
    ) -> Result<Option<LayerSnapshot>, Error> {
        let layer = admission.layer(index)?;
        let store = self.store()?;
        let view = sandbox.view()?;
        let host = &self.0.shared.host;
        let meter = self.meter();
        let rotate_upper = move || {
            let context = MountContext {
                merged: Some(view.mounts[index].as_fd()),
                protected: &host.protected(&layer.origin.workspace),
                // Forks share these bytes, and a rename can be repeated, so they count.
                on_growth: &|_| {},
            };
            let budget = SnapshotSpace {
                layer_store: &store.layer_store,
                room: meter.max_bytes().saturating_sub(meter.lower_bytes()),
            };
            layer.can_stack(&store.layer_store).then(|| layer.rotate_upper(context, budget)).transpose()
        };
        let Some((layer_snapshot, swap)) = block_in_place(rotate_upper)? else { return Ok(None) };
        if let Some(shell) = admission.shell() {
            shell.settle().await;
        }
        let plan = admission.mounts.plan.as_ref().expect("a live session has a plan");
        let new = plan.mount(index, &swap.new);
        let old = plan.mount(index, &swap.old);
        let remounted = sandbox.rotate_upper(index, new, old).await;
        let swaps = vec![(index, swap)];
        if let Ok(true) = remounted {
            self.set_mounts(admission, admission.mounts.with(&swaps), None).await?;
            return Ok(Some(layer_snapshot));
        }
        if let Err(error) = &remounted {
            self.end_unless_unchanged(sandbox, error).await;
        }
        block_in_place(|| revert(swaps, Some(sandbox)));
        Ok(remounted.map(|_| None)?)
    }

    async fn copy(&self, layer: Layer, purpose: Purpose) -> Result<LayerSnapshot, Error> {
        if purpose == Purpose::Snapshot {
            return block_in_place(|| self.copy_for_snapshot(&layer));
        }
        let room = self.meter().max_bytes().saturating_sub(self.meter().scan().await);
        let host = &self.0.shared.host;
        let budget = SnapshotSpace { layer_store: &self.store()?.layer_store, room };
        Ok(block_in_place(|| layer.snapshot_by_copy(&host.protected(&layer.origin.workspace), budget))?)
    }

    /// Ends every process, and goes back to the files and the shell state of a checkpoint.
    pub async fn roll_back(&self, checkpoint_id: String) -> Result<(), Error> {
        let session = self.clone();
        self.run_operation("rollback", async move {
            let checkpoint = session.find_checkpoint(&checkpoint_id).await?;
            let store = session.store()?;
            // First, so that a refusal stops nothing.
            block_in_place(|| {
                checkpoint.layer_snapshots.iter().flatten().try_for_each(LayerSnapshot::check)
            })?;
            let mut admission = session.preempt().await?;
            let reserve = if session.is_disk_full() {
                session.release_disk_reserve(&mut admission).await?
            } else {
                None
            };
            let saved_state = checkpoint.saved_state.clone();
            let swap_one = move |index: usize, layer: &Layer| {
                let layer_snapshot =
                    checkpoint.layer_snapshots[index].as_ref().expect("each overlay is in the checkpoint");
                Ok(layer.roll_back(layer_snapshot, &store.layer_store)?)
            };
            let swaps = session.swap_on_disk(&admission, session.overlays(None)?, swap_one)?;
            let old_layers = session.mount(&mut admission, swaps, true).await?;
            let rest = SpawnOnDrop::new(async move {
                drop(old_layers);
                let is_lazy = admission.mounts.plan.as_ref().is_some_and(|plan| plan.lazy_shell);
                let lease = admission.lease.as_mut().expect("preemptive work has the shell");
                lease.replace(None, saved_state);
                if !is_lazy {
                    // If it does not start now, the next run tries again and says why.
                    let _ = lease.ready_shell().await;
                }
            });
            let Some(reserve) = reserve else { return Ok(Some(rest)) };
            // The reserve needs the room that the old layers take.
            drop(rest);
            reserve.refill().await;
            Ok(None)
        })
        .await
        .map(drop)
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
        self.mount(admission, Vec::new(), true).await?;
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

/// Refuses to keep a saved state past the total. A small one may pass it by a quarter, so that one
/// session's large states do not deny checkpoints to all the others.
fn check_room_for(state: Option<&SavedState>) -> Result<(), Exceeded> {
    if state.is_some_and(|state| state.bytes() > SMALL_STATE_BYTES) {
        return SHELL_STATE.check();
    }
    let limit = SHELL_STATE.limit();
    if SHELL_STATE.used() > limit.saturating_add(limit / 4) { Err(SHELL_STATE.refuse()) } else { Ok(()) }
}

/// Makes sure that no code of the user's runs. Returns whether a paused process uses one of these mounts.
async fn pause_and_list_users(
    admission: &mut Admission,
    sandbox: &Sandbox,
    mounts: &[usize],
) -> Result<bool, Error> {
    if let Some(shell) = admission.shell() {
        // Then it can go on stepping out while the layers are prepared.
        if shell.has_no_traps() && sandbox.process_count(Some(shell.pid())).await? == 0 {
            return Ok(false);
        }
        shell.settle().await;
    }
    let shell = admission.shell().map(|shell| shell.pid());
    Ok(!sandbox.pause_and_list_users(mounts.into(), shell).await?.is_empty())
}
