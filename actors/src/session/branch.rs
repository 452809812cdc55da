//! Takes a checkpoint. It has the session to itself, and answers as soon as the files are right: the shell
//! catches up before the next work is admitted.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::SystemTime;

use execd_budget::{Exceeded, SHELL_STATE};
use execd_bwrap::Sandbox;
use execd_layers::{Layer, LayerSnapshot, MountContext, SnapshotSpace};
use execd_shell::SavedState;
use execd_sys::fs::View;
use execd_sys::process::table::pids;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::Session;
use super::admission::{Admission, Work};
use super::mounts::revert;
use crate::error::Error;
use crate::pool::Checkpoint;
use crate::spawn_on_drop::SpawnOnDrop;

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

impl Session {
    pub async fn checkpoint(&self) -> Result<Arc<Checkpoint>, Error> {
        let session = self.clone();
        let capture = async move { session.capture_and_hold(Purpose::Checkpoint).await };
        self.run_operation("checkpoint", capture).await.map(|(checkpoint, _resume)| checkpoint)
    }

    pub(crate) async fn capture(&self, purpose: Purpose) -> Result<Arc<Checkpoint>, Error> {
        self.capture_and_hold(purpose).await.map(|(checkpoint, _resume)| checkpoint)
    }

    /// The session goes on once the second value is dropped.
    async fn capture_and_hold(
        &self,
        purpose: Purpose,
    ) -> Result<(Arc<Checkpoint>, Option<SpawnOnDrop>), Error> {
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
        let is_quiet = is_quiet(&mut admission, &sandbox);
        let ready = self.ready_snapshots(&admission)?;
        if admission.mounts.overlays().all(|(index, _)| ready[index].is_some()) {
            return Ok((keep(ready).await?, None));
        }
        if let Some(shell) = admission.shell() {
            shell.step_out().await;
        }
        let kept = match self.take_snapshots(&mut admission, &sandbox, ready, is_quiet, purpose).await {
            Ok(snapshots) => keep(snapshots).await,
            Err(error) => Err(error),
        };
        let session = self.clone();
        let likely_target = kept.as_ref().ok().filter(|_| listed && self.restarts() > 0).cloned();
        let resume = SpawnOnDrop::after_reply(async move {
            admission.resume().await;
            if let Some(checkpoint) = likely_target {
                session.prepare_rollback(checkpoint).await;
            }
        });
        Ok((kept?, Some(resume)))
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
        is_quiet: bool,
        purpose: Purpose,
    ) -> Result<Vec<Option<LayerSnapshot>>, Error> {
        let indices = self.overlays(None)?;
        // A quiet shell goes on stepping out while the layers are prepared.
        let is_in_use = !is_quiet && pause_and_list_users(admission, sandbox, &indices).await?;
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

/// Whether no code of the user's can run, even without a pause.
fn is_quiet(admission: &mut Admission, sandbox: &Sandbox) -> bool {
    let Some(shell) = admission.shell().filter(|shell| shell.has_no_traps()) else { return false };
    // Quicker than asking init.
    let is_alone = |view: Arc<View>| Ok(pids(&view.root, "proc")?.all(|pid| pid == shell.pid()));
    sandbox.view().and_then(is_alone).unwrap_or(false)
}

/// Makes sure that no code of the user's runs. Returns whether a paused process uses one of these mounts.
async fn pause_and_list_users(
    admission: &mut Admission,
    sandbox: &Sandbox,
    mounts: &[usize],
) -> Result<bool, Error> {
    if let Some(shell) = admission.shell() {
        shell.settle().await;
    }
    let shell = admission.shell().map(|shell| shell.pid());
    Ok(!sandbox.pause_and_list_users(mounts.into(), shell).await?.is_empty())
}
