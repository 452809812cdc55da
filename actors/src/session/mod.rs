//! An isolated session: the handle that routes use, and the actor behind it.
//!
//! The actor only decides who may go ahead. Runs, diffs and commits do their work in tasks, so
//! that a delete is answered at once whatever is going on.
//!
//! `actor` holds all of the state, and `message` lists what it takes. Most other files add one kind
//! of work to `Session`: each asks for an admission, works in a task, and drops the admission.

mod actor;
mod admission;
mod branch;
mod cancel;
mod checkpoints;
mod commit;
mod diff;
mod ending;
mod entered;
mod file_watch;
mod file_watcher;
mod files;
mod filters;
mod finished;
mod live;
mod lost;
mod message;
mod meter;
mod mounts;
mod network;
mod next_uppers;
mod pause;
mod refresh;
mod registry;
mod rollback;
mod run;
mod shared;
mod snapshot;
mod terminal;
mod workspace_locks;

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};

use execd_budget::Reservation;
use execd_bwrap::{Group, Usage};
use execd_conf::WorkspaceMode;
use execd_network::Network;
use ractor::{ActorRef, RpcReplyPort};
use tokio::sync::{oneshot, watch};
use tokio::task::{block_in_place, spawn_blocking};
use uuid::Uuid;

pub use self::admission::Admission;
use self::admission::Work;
pub(crate) use self::branch::Purpose;
pub use self::commit::CommitRequest;
pub use self::diff::DiffFormat;
pub use self::ending::Cause;
pub use self::entered::{Entered, record_writes};
pub use self::file_watch::WatchEvent;
use self::message::Message;
use self::meter::Meter;
use self::mounts::SessionMounts;
pub use self::run::{Run, RunRequest};
pub use self::shared::Shared;
pub use self::terminal::ActivityGuard;
pub use self::workspace_locks::WorkspaceLocks;
use crate::ask::ask;
use crate::error::Error;
use crate::metrics;
use crate::pool::{ReadySandbox, SessionPlan};
use crate::spec::{MountSpec, SessionSpec};
use crate::store::{Manifest, Stored};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Active,
    /// Its sandbox ended without being asked to.
    Dead,
    /// It was deleted or expired, and its layers are retained.
    Destroyed,
}

/// The actor's state as it last published it.
#[derive(Clone)]
pub struct Summary {
    pub status: Status,
    /// Why the session is not active.
    pub ended_by: Option<Arc<str>>,
    pub last_run_at: SystemTime,
    /// When it is ended for idleness or, if it has ended, removed. Never while it is working.
    pub expires: Option<Instant>,
    pub working: bool,
    /// Grows whenever the layers may have changed.
    pub(crate) activity: u64,
    /// How many rollbacks and resets have begun. Each kills its processes.
    pub(crate) restarts: u64,
    /// Its overlays show all host writes up to this generation.
    pub(crate) fresh_generation: u64,
    pub(crate) mounts: Arc<SessionMounts>,
    /// The size of all lower layers that it or its checkpoints use.
    pub(crate) lower_bytes: u64,
}

impl Summary {
    fn ended_error(&self) -> Error {
        Error::Ended(self.ended_by.as_deref().unwrap_or_default().into())
    }
}

#[derive(Clone)]
pub struct Session(Arc<Inner>);

struct Inner {
    id: Uuid,
    manifest: Manifest,
    shared: Arc<Shared>,
    actor: ActorRef<Message>,
    summary: watch::Receiver<Summary>,
    meter: Arc<Meter>,
    network: Option<Arc<Network>>,
    paused: AtomicBool,
}

impl Session {
    pub(crate) async fn start(
        shared: Arc<Shared>,
        manifest: Manifest,
        plan: Arc<SessionPlan>,
        mut built: ReadySandbox,
        slot: Reservation,
    ) -> Result<Self, Error> {
        let network = network::start(&shared, &manifest.spec, &mut built).await?;
        let sandbox = built.launcher.executor();
        execd_audit::label(built.id, || Ok((sandbox.init_pid()?, sandbox.gone())));
        tracing::debug!(id = %built.id, workspace = ?plan.workspace(), "session created");
        Ok(actor::start(shared, manifest, plan, built, network, slot).await?)
    }

    /// This must follow `start`, unless the session is ended instead.
    pub(crate) fn finish_start(&self) {
        let _ = self.0.actor.cast(Message::Claimed);
    }

    /// Serves the layers of a session whose sandbox is gone.
    pub(crate) async fn revive(shared: Arc<Shared>, stored: Stored, cause: &str) -> io::Result<Self> {
        actor::start_retained(shared, stored, cause).await
    }

    /// Serves the layers of a session whose actor has panicked. Dropping its state has killed the sandbox.
    fn recover_layers(shared: Arc<Shared>, id: Uuid) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            // Its handle holds the lower layers until they are loaded again.
            let _failed = shared.registry.remove(&id);
            let Some(store) = shared.store() else { return };
            let retention = shared.settings.get().retain.0;
            if let Ok(Ok(Some(stored))) = spawn_blocking(move || store.load(id, retention)).await {
                let _ = Self::revive(shared, stored, "its actor failed").await;
            }
        })
    }

    pub fn id(&self) -> Uuid {
        self.0.id
    }

    pub fn spec(&self) -> &SessionSpec {
        &self.0.manifest.spec
    }

    pub fn created_at(&self) -> SystemTime {
        self.0.manifest.created_at
    }

    pub fn summary(&self) -> Summary {
        self.0.summary.borrow().clone()
    }

    /// What a live session with limits uses now.
    pub fn usage(&self) -> Option<Usage> {
        // Reading `cpu.stat` waits for a lock that the whole kernel shares.
        self.group().map(|group| block_in_place(|| group.usage()))
    }

    fn group(&self) -> Option<Arc<Group>> {
        self.mounts().sandbox.upgrade()?.group()
    }

    fn mounts(&self) -> Arc<SessionMounts> {
        self.0.summary.borrow().mounts.clone()
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    fn has_ended(&self) -> Error {
        self.0.summary.borrow().ended_error()
    }

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        &self.0.meter
    }

    async fn ask<T: Send + 'static>(
        &self,
        message: impl FnOnce(RpcReplyPort<Result<T, Error>>) -> Message,
    ) -> Result<T, Error> {
        ask(&self.0.actor, message).await.unwrap_or_else(|_| Err(Error::no_session(self.id())))
    }

    async fn admit(&self, work: Work) -> Result<Admission, Error> {
        let _waiting = metrics::mailbox_wait(match work {
            Work::Shared => "shared",
            Work::Run(_) => "run",
            Work::Exclusive | Work::Preemptive => "exclusive",
        });
        self.check_not_paused()?;
        self.ask(|reply| Message::Admit(work, reply)).await
    }

    /// Waits for admission beside other shared work, such as runs and diffs.
    pub async fn share(&self) -> Result<Admission, Error> {
        self.admit(Work::Shared).await
    }

    /// Waits, for a bounded time, until nothing else is admitted.
    async fn exclude(&self, work: Work) -> Result<Admission, Error> {
        // Even with a `commit_wait` of zero, the actor needs time to answer, and a run needs time to stop.
        let least = Duration::from_millis(if matches!(work, Work::Preemptive) { 10_000 } else { 100 });
        let timeout = self.0.shared.settings.get().commit_wait.0.max(least);
        let admitted = self.admit(work);
        let admission = tokio::time::timeout(timeout, admitted).await.unwrap_or_else(|_| {
            let _ = self.0.actor.cast(Message::WaiterLeft);
            Err(Error::Busy(format!(
                "a run or transfer was still in progress after {timeout:?}; wait for it or stop it"
            )))
        })?;
        // A pause may have been ahead of it.
        self.check_not_paused().map(|()| admission)
    }

    /// The indices of the mounts that pass `predicate`: the one at `path`, or else all.
    fn mount_indices(
        &self,
        path: Option<&Path>,
        predicate: impl Fn(&MountSpec) -> bool,
    ) -> Result<Vec<usize>, Error> {
        let mounts = &self.spec().mounts;
        if let Some(path) = path.filter(|path| !mounts.iter().any(|mount| mount.path == *path)) {
            return Err(Error::Invalid(format!("path {path:?} is none of the session's mounts")));
        }
        let is_chosen =
            |index: &usize| predicate(&mounts[*index]) && path.is_none_or(|path| mounts[*index].path == path);
        Ok((0..mounts.len()).filter(is_chosen).collect())
    }

    /// The indices of the mounts with a stored layer. It fails if there is none.
    fn persisted(&self, path: Option<&Path>) -> Result<Vec<usize>, Error> {
        let none =
            || Error::NotFound("there is no stored layer: that takes mode `overlay` with `persist`".into());
        Some(self.mount_indices(path, |mount| mount.persist)?)
            .filter(|chosen| !chosen.is_empty())
            .ok_or_else(none)
    }

    /// The indices of the mounts in mode `overlay`. It fails if there is none.
    fn overlays(&self, path: Option<&Path>) -> Result<Vec<usize>, Error> {
        let none = || {
            Error::Invalid(
                "this takes a workspace in mode `overlay`: `rw` and `ro` keep no layer of changes".into(),
            )
        };
        let chosen = self.mount_indices(path, |mount| mount.mode == WorkspaceMode::Overlay)?;
        Some(chosen).filter(|chosen| !chosen.is_empty()).ok_or_else(none)
    }

    pub fn check_overlay(&self) -> Result<(), Error> {
        self.overlays(None).map(drop)
    }

    /// Asks the actor to end the session. The answer comes when its processes are gone.
    pub(crate) fn end(&self, cause: Cause) -> oneshot::Receiver<Result<(), Error>> {
        ask(&self.0.actor, |reply| Message::End(cause, reply))
    }

    /// As `delete`, but waits for nothing.
    pub fn discard(&self) {
        let _ = self.0.actor.cast(Message::end(Cause::Deleted));
    }

    /// Stops whatever is running. `purge` also removes layers that would be, or are, retained.
    pub async fn delete(&self, purge: bool) -> Result<(), Error> {
        self.ask(|reply| Message::End(if purge { Cause::Purged } else { Cause::Deleted }, reply)).await
    }
}
