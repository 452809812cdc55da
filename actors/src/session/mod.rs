//! An isolated session: the handle that routes use, and the actor behind it.
//!
//! The actor only decides who may go ahead. Runs, diffs and commits do their work in tasks, so
//! that a delete is answered at once whatever is going on.

mod actor;
mod admission;
mod branch;
mod checkpoints;
mod commit;
mod diff;
mod ending;
mod file_watch;
mod file_watcher;
mod files;
mod finished;
mod live;
mod lost;
mod meter;
mod mounts;
mod refresh;
mod registry;
mod run;
mod shared;
mod terminal;
mod workspace_locks;

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use execd_budget::Reservation;
use execd_bwrap::{Group, Usage};
use execd_conf::WorkspaceMode;
use ractor::{ActorRef, RpcReplyPort};
use tokio::sync::{oneshot, watch};
use tokio::task::{block_in_place, spawn_blocking};
use uuid::Uuid;

use self::actor::{Message, SessionActor, State};
use self::admission::{Admission, Work};
pub use self::commit::CommitRequest;
pub use self::diff::DiffFormat;
pub use self::ending::Cause;
pub use self::file_watch::WatchEvent;
use self::live::Live;
use self::meter::Meter;
use self::mounts::SessionMounts;
pub use self::registry::Registry;
pub use self::run::{Run, RunRequest};
pub use self::shared::Shared;
pub use self::terminal::SandboxChild;
pub use self::workspace_locks::WorkspaceLocks;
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
    /// Its overlays show all host writes up to this generation.
    pub(crate) fresh_generation: u64,
    pub(crate) footing: Arc<SessionMounts>,
    /// The size of all frozen layers that it or its checkpoints use.
    pub(crate) frozen_bytes: u64,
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
}

impl Session {
    pub(crate) async fn start(
        shared: Arc<Shared>,
        manifest: Manifest,
        plan: Arc<SessionPlan>,
        built: ReadySandbox,
        slot: Reservation,
    ) -> io::Result<Self> {
        let ReadySandbox { id, launcher, shell, snapshot, directory, layers, generation } = built;
        execd_audit::label(id, || Ok((launcher.sandbox.init_pid()?, launcher.sandbox.gone())));
        let footing = SessionMounts::new(layers, Some((&launcher.sandbox, &plan)));
        let mut state = State::new(id, shared, manifest, directory, footing, plan.layer_max_bytes);
        if snapshot.is_some() {
            // A fork's shell has looked its directory up. Other overlays have read nothing yet.
            state.summary.fresh_generation = generation;
        }
        state.live = Some(Live::new(launcher, plan.clone(), shell, snapshot, slot));
        tracing::debug!(%id, workspace = ?plan.workspace(), "session created");
        Self::spawn(state).await
    }

    /// Serves the layers of a session whose sandbox is gone.
    pub(crate) async fn revive(shared: Arc<Shared>, stored: Stored, cause: &str) -> io::Result<Self> {
        let Stored { id, manifest, directory, layers, damage } = stored;
        let left = manifest.retained_until.and_then(|until| until.duration_since(SystemTime::now()).ok());
        let mut state =
            State::new(id, shared, manifest, Some(directory), SessionMounts::new(layers, None), u64::MAX);
        state.damage = damage;
        state.mark_ended(Status::Destroyed, cause, left.unwrap_or_default());
        Self::spawn(state).await
    }

    async fn spawn(state: State) -> io::Result<Self> {
        let (id, shared, manifest, summary) =
            (state.id, state.shared.clone(), state.manifest.clone(), state.subscribe());
        let meter = state.meter.clone();
        let after_panic = shared.clone();
        let actor =
            shared.supervisor.spawn(SessionActor, state, move || Self::salvage(after_panic, id)).await?;
        let session = Self(Arc::new(Inner { id, manifest, shared, actor, summary, meter }));
        session.0.shared.registry.insert(id, session.clone());
        Ok(session)
    }

    /// Dropping a failed actor's state killed its sandbox. Its layers are served as after a crash.
    fn salvage(shared: Arc<Shared>, id: Uuid) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            // Its handle holds the frozen layers until they are loaded again.
            let _failed = shared.registry.remove(&id);
            let (Some(store), retention) = (shared.store(), shared.settings.get().retain.0) else {
                return;
            };
            if let Ok(Ok(Some(stored))) = spawn_blocking(move || store.load(id, retention)).await {
                drop(Self::revive(shared, stored, "its actor failed").await);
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
        self.footing().sandbox.upgrade()?.group()
    }

    fn footing(&self) -> Arc<SessionMounts> {
        self.0.summary.borrow().footing.clone()
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    fn has_ended(&self) -> Error {
        Error::Ended(self.summary().ended_by.as_deref().unwrap_or_default().into())
    }

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        &self.0.meter
    }

    async fn ask<T: Send + 'static>(
        &self,
        message: impl FnOnce(RpcReplyPort<Result<T, Error>>) -> Message,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        drop(self.0.actor.cast(message(reply.into())));
        answer.await.unwrap_or_else(|_| Err(Error::no_session(self.id())))
    }

    async fn admit(&self, work: Work) -> Result<Admission, Error> {
        let _waiting = metrics::mailbox_wait(match work {
            Work::Shared => "shared",
            Work::Run(_) => "run",
            Work::Exclusive | Work::Urgent => "exclusive",
        });
        self.ask(|reply| Message::Admit(work, reply)).await
    }

    /// Waits for a turn beside other shared work, such as runs and diffs.
    pub async fn share(&self) -> Result<Admission, Error> {
        self.admit(Work::Shared).await
    }

    /// Waits, for a bounded time, until nothing else is admitted.
    async fn exclude(&self, work: Work) -> Result<Admission, Error> {
        // Even with no patience, the actor needs a moment to say yes, and a run some to stop.
        let least = Duration::from_millis(if matches!(work, Work::Urgent) { 10_000 } else { 100 });
        let patience = self.0.shared.settings.get().commit_wait.0.max(least);
        let admitted = self.admit(work);
        tokio::time::timeout(patience, admitted).await.unwrap_or_else(|_| {
            drop(self.0.actor.cast(Message::Review));
            Err(Error::Busy(format!(
                "a run or transfer was still in progress after {patience:?}; wait for it or stop it"
            )))
        })
    }

    /// The indices of the mounts that pass `is_fit`: the one at `path`, or else all.
    fn mounts(&self, path: Option<&Path>, is_fit: impl Fn(&MountSpec) -> bool) -> Result<Vec<usize>, Error> {
        let mounts = &self.spec().mounts;
        if let Some(path) = path.filter(|path| !mounts.iter().any(|mount| mount.path == *path)) {
            return Err(Error::Invalid(format!("path {path:?} is none of the session's mounts")));
        }
        let is_chosen =
            |index: &usize| is_fit(&mounts[*index]) && path.is_none_or(|path| mounts[*index].path == path);
        Ok((0..mounts.len()).filter(is_chosen).collect())
    }

    /// Those with a stored layer. There is at least one.
    fn persisted(&self, path: Option<&Path>) -> Result<Vec<usize>, Error> {
        let none =
            || Error::NotFound("there is no stored layer: that takes mode `overlay` with `persist`".into());
        Some(self.mounts(path, |mount| mount.persist)?).filter(|chosen| !chosen.is_empty()).ok_or_else(none)
    }

    /// Those in mode `overlay`. There is at least one.
    fn overlays(&self, path: Option<&Path>) -> Result<Vec<usize>, Error> {
        let none = || {
            Error::Invalid(
                "this takes a workspace in mode `overlay`: `rw` and `ro` keep no layer of changes".into(),
            )
        };
        let chosen = self.mounts(path, |mount| mount.mode == WorkspaceMode::Overlay)?;
        Some(chosen).filter(|chosen| !chosen.is_empty()).ok_or_else(none)
    }

    pub fn check_overlay(&self) -> Result<(), Error> {
        self.overlays(None).map(drop)
    }

    /// Asks the actor to end the session. The answer comes when its processes are gone.
    pub(crate) fn end(&self, cause: Cause) -> oneshot::Receiver<Result<(), Error>> {
        let (reply, answer) = oneshot::channel();
        drop(self.0.actor.cast(Message::End(cause, reply.into())));
        answer
    }

    /// As `delete`, but waits for nothing.
    pub fn discard(&self) {
        drop(self.end(Cause::Deleted));
    }

    /// Stops whatever is running. `purge` also removes layers that would be, or are, retained.
    pub async fn delete(&self, purge: bool) -> Result<(), Error> {
        self.ask(|reply| Message::End(if purge { Cause::Purged } else { Cause::Deleted }, reply)).await
    }
}
