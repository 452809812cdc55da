//! Checkpoint, rollback and reset. Each has the session to itself, and answers as soon as the files
//! are right: the shell catches up before the next work is admitted.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use execd_bwrap::Sandbox;
use execd_layers::{Budget, Layer, LayerSnapshot, MountContext};
use futures_util::future::OptionFuture;
use tokio::task::{block_in_place, yield_now};
use tokio::time::timeout;
use uuid::Uuid;

use super::Session;
use super::admission::{Admission, Work};
use super::mounts::{SessionMounts, revert};
use crate::error::Error;
use crate::pool::{Checkpoint, ReadySandbox, SessionPlan};
use crate::store::DiskReserve;

/// How long a reset waits for the old processes to go.
const RESET_PATIENCE: Duration = Duration::from_secs(2);

impl Session {
    pub async fn checkpoint(&self) -> Result<Arc<Checkpoint>, Error> {
        let session = self.clone();
        self.run_operation("checkpoint", async move { session.capture(true).await }).await
    }

    /// The present state. Unless it is `listed`, it lasts only as long as its forks need it.
    pub(crate) async fn capture(&self, listed: bool) -> Result<Arc<Checkpoint>, Error> {
        self.0.shared.check_room()?;
        let mut admission = self.exclude(Work::Exclusive).await?;
        let limit = self.0.shared.settings.get().max_checkpoints;
        if self.use_checkpoints(|checkpoints| Ok(checkpoints.count())).await? >= limit && listed {
            return Err(Error::TooMany(format!("max_checkpoints ({limit}) is reached; delete one first")));
        }
        let (Some(sandbox), Some(lease)) = (admission.sandbox.clone(), &admission.lease) else {
            return Err(self.has_ended());
        };
        let snapshot = lease.snapshot.clone();
        let keep = async |images| {
            let checkpoint =
                Arc::new(Checkpoint { id: Uuid::new_v4(), created_at: SystemTime::now(), images, snapshot });
            let kept = Some(checkpoint.clone()).filter(|_| listed);
            self.use_checkpoints(|checkpoints| Ok(kept.map(|kept| checkpoints.add(kept))))
                .await
                .map(|_| checkpoint)
        };
        let ready = self.ready_images(&admission)?;
        if admission.footing.overlays().all(|(index, _)| ready[index].is_some()) {
            return keep(ready).await;
        }
        if let Some(shell) = admission.shell() {
            shell.step_out().await;
        }
        let kept = match self.take_images(&mut admission, &sandbox, ready).await {
            Ok(images) => keep(images).await,
            Err(error) => Err(error),
        };
        tokio::spawn(admission.resume());
        kept
    }

    /// An image of each overlay whose top is empty.
    fn ready_images(&self, admission: &Admission) -> std::io::Result<Vec<Option<LayerSnapshot>>> {
        let store = self.store()?;
        let image =
            |layer: &Option<Layer>| layer.as_ref().map_or(Ok(None), |layer| layer.ready_image(&store.shelf));
        block_in_place(|| admission.footing.layers.iter().map(image).collect())
    }

    async fn take_images(
        &self,
        admission: &mut Admission,
        sandbox: &Arc<Sandbox>,
        mut images: Vec<Option<LayerSnapshot>>,
    ) -> Result<Vec<Option<LayerSnapshot>>, Error> {
        let indices = self.overlays(None)?;
        let is_held = pause_and_list_users(admission, sandbox, &indices).await?;
        if images.iter().any(Option::is_some) {
            // All must be of one moment, and processes ran until now.
            images = self.ready_images(admission)?;
        }
        for index in indices {
            if images[index].is_none() && !is_held {
                images[index] = self.freeze(admission, sandbox, index).await?;
            }
            if images[index].is_none() {
                images[index] = Some(self.copy(admission.layer(index)?).await?);
            }
        }
        Ok(images)
    }

    /// Freezes a top and mounts an empty one over it. `None` means that it must be copied instead.
    async fn freeze(
        &self,
        admission: &mut Admission,
        sandbox: &Arc<Sandbox>,
        index: usize,
    ) -> Result<Option<LayerSnapshot>, Error> {
        let (layer, store, view) = (admission.layer(index)?, self.store()?, sandbox.view());
        let (host, meter) = (&self.0.shared.host, self.meter());
        let freeze = move || {
            let surroundings = MountContext {
                merged: view.as_ref().map(|view| view.mounts[index].as_fd()),
                protected: &host.protected(&layer.origin.workspace),
                // Forks share these bytes, and a rename can be repeated, so they count.
                grew: &|_| {},
            };
            let budget =
                Budget { shelf: &store.shelf, room: meter.max_bytes().saturating_sub(meter.frozen_bytes()) };
            layer.can_stack(&store.shelf).then(|| layer.freeze(surroundings, budget)).transpose()
        };
        let Some((image, swap)) = block_in_place(freeze)? else { return Ok(None) };
        if let Some(shell) = admission.shell() {
            shell.settle().await;
        }
        let plan = admission.footing.plan.as_ref().expect("a live session has a plan");
        let (new, old) = (plan.mount(index, &swap.new), plan.mount(index, &swap.old));
        let (frozen, swaps) = (sandbox.freeze(index, new, old).await, vec![(index, swap)]);
        if let Ok(true) = frozen {
            self.set_mounts(admission, admission.footing.with(&swaps), None).await?;
            return Ok(Some(image));
        }
        if let Err(error) = &frozen {
            self.end_unless_unchanged(sandbox, error).await;
        }
        block_in_place(|| revert(swaps, Some(sandbox)));
        Ok(frozen.map(|_| None)?)
    }

    async fn copy(&self, layer: Layer) -> Result<LayerSnapshot, Error> {
        let room = self.meter().max_bytes().saturating_sub(self.meter().scan().await);
        let (host, budget) = (&self.0.shared.host, Budget { shelf: &self.store()?.shelf, room });
        Ok(block_in_place(|| layer.copy_image(&host.protected(&layer.origin.workspace), budget))?)
    }

    /// Ends every process, and goes back to the files and the shell state of a checkpoint.
    pub async fn roll_back(&self, checkpoint_id: String) -> Result<(), Error> {
        let session = self.clone();
        self.run_operation("rollback", async move {
            let (checkpoint, store) = (session.find_checkpoint(&checkpoint_id).await?, session.store()?);
            // First, so that a refusal stops nothing.
            block_in_place(|| checkpoint.images.iter().flatten().try_for_each(LayerSnapshot::check))?;
            let mut admission = session.exclude_urgently().await?;
            let reserve = if session.is_disk_full() {
                session.release_disk_reserve(&mut admission).await?
            } else {
                None
            };
            let snapshot = checkpoint.snapshot.clone();
            let succeed = move |index: usize, layer: &Layer| {
                let image = checkpoint.images[index].as_ref().expect("each overlay has an image");
                Ok(layer.roll_back(image, &store.shelf)?)
            };
            let swaps = session.hand_over(&admission, session.overlays(None)?, succeed)?;
            session.mount(&mut admission, swaps, true).await?;
            tokio::spawn(async move {
                // Lets the reply go out first.
                yield_now().await;
                let lease = admission.lease.as_mut().expect("urgent work has the shell");
                (lease.shell, lease.snapshot) = (None, snapshot);
                // If it does not start now, the next run tries again and says why.
                drop(lease.ready_shell().await);
            });
            OptionFuture::from(reserve.map(DiskReserve::refill)).await;
            Ok(())
        })
        .await
    }

    /// Stops the session's runs and transfers, and waits until nothing else is admitted.
    pub(crate) async fn exclude_urgently(&self) -> Result<Admission, Error> {
        self.exclude(Work::Urgent).await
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
        admission.lease.as_mut().expect("urgent work has the shell").shell = None;
        let reserve = self.store()?.reserve.clone();
        Ok(block_in_place(|| reserve.release())?.then_some(reserve))
    }

    /// Moves the session into a new sandbox, whose layers take the place of its own.
    pub(crate) async fn renew(
        &self,
        mut admission: Admission,
        plan: Arc<SessionPlan>,
        built: ReadySandbox,
    ) -> Result<(), Error> {
        let ReadySandbox { launcher, shell, snapshot, directory, mut layers, .. } = built;
        let succeed = move |index: usize, layer: &Layer| {
            Ok(layer.replace_with(layers[index].take().expect("each overlay has a layer"))?)
        };
        let swaps = self.hand_over(&admission, self.overlays(None)?, succeed)?;
        let footing = SessionMounts {
            rewinds: admission.footing.rewinds + 1,
            sandbox: Arc::downgrade(&launcher.sandbox),
            plan: Some(plan.clone()),
            ..admission.footing.with(&swaps)
        };
        execd_audit::label(self.id(), || Ok((launcher.sandbox.init_pid()?, launcher.sandbox.gone())));
        self.set_mounts(&mut admission, footing, Some(launcher.clone())).await?;

        let old = admission.sandbox.replace(launcher.sandbox.clone()).expect("urgent work has a sandbox");
        let mut lease = admission.lease.take().expect("urgent work has the shell");
        (lease.launcher, lease.plan, lease.shell, lease.snapshot) = (launcher, plan, Some(shell), snapshot);
        drop(tokio::join!(timeout(RESET_PATIENCE, old.gone()), lease.settle()));
        // It holds the old layers now.
        drop(directory);
        Ok(())
    }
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
