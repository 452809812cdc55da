//! Gives sessions their sandboxes: on create, fork and reset.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use execd_api::isolated::CreateRequest;
use execd_budget::Reservation;
use execd_sys::Failure;
use execd_sys::process::own_ids;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::Sessions;
use super::plan::plan;
use crate::ask::ask;
use crate::error::Error;
use crate::metrics;
use crate::pool::{self, Claimed, Factory, Fork, ReadySandbox, SessionPlan, Stage};
use crate::session::{Cause, Purpose, Session};
use crate::spec::{self, RequestError, SessionImage, SessionSpec};
use crate::store::{DiskReserve, Manifest};

/// How many forks of one request are built at a time.
const PARALLEL_FORKS: usize = 4;

/// A new session whose id the client does not have yet. Dropping this deletes it, since no one else could.
struct Unclaimed(Option<Session>);

impl Unclaimed {
    /// The task that sends the reply calls this, so the session is recorded while that is on its way.
    fn claim(mut self) -> Session {
        let session = self.0.take().expect("only this takes the session");
        session.finish_start();
        session
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(session) = self.0.take() {
            session.end(Cause::Purged);
        }
    }
}

impl Sessions {
    /// Checks a request, and fills in the defaults of the present settings and of this host.
    pub fn spec_for(&self, request: CreateRequest) -> Result<SessionSpec, RequestError> {
        let found = self.capabilities();
        let can_persist = found.persist.is_ok() || found.persist_lacks_space;
        spec::from_request(request, &self.shared.settings.get(), can_persist, |named| {
            self.snapshot_to_start(named)
        })
    }

    /// Dropping the future leaves no session, here and in `fork`.
    pub async fn create(self: &Arc<Self>, spec: SessionSpec) -> Result<Session, Error> {
        self.create_as(None, spec).await
    }

    /// The same, under an `id` that no other session has.
    pub async fn create_as(
        self: &Arc<Self>,
        id: Option<Uuid>,
        mut spec: SessionSpec,
    ) -> Result<Session, Error> {
        if spec.persists() {
            self.probed.retry_persist().await;
        }
        self.capabilities().check(&spec)?;
        if let Some(image) = spec.image.as_mut().filter(|image| image.stored().is_none()) {
            let stored = self.images().ensure(&image.uri, image.auth()).await?;
            if !stored.has_root() {
                let uri = &image.uri;
                return Err(Error::Invalid(format!(
                    "{uri} is a snapshot on a host's root, so it takes `snapshot_id`"
                )));
            }
            *image = SessionImage::resolved(image.uri.clone(), stored.clone());
            spec.start_from(&stored);
        }
        let sessions = self.clone();
        let create = async move {
            let slot = sessions.take_slot()?;
            sessions.check_totals(&spec)?;
            let plan = sessions.plan(&spec, &[])?;
            let mut ready = sessions.obtain(&plan, None).await?;
            if let Some(id) = id {
                block_in_place(|| ready.set_id(id))?;
            }
            sessions.start_session(Manifest::new(Arc::new(spec)), plan, ready, slot).await
        };
        metrics::spawn_timed("create", create).await.map(Unclaimed::claim)
    }

    /// Makes `count` sessions, or none, from a checkpoint of `parent` or else from its present state.
    /// `spec` comes from `spec::for_fork`.
    pub async fn fork(
        self: &Arc<Self>,
        parent: Session,
        spec: SessionSpec,
        checkpoint: Option<String>,
        count: usize,
    ) -> Result<Vec<Session>, Error> {
        self.check_branching(&parent)?;
        self.capabilities().check(&spec).map_err(refuse_override)?;
        parent.check_workspaces().await?;
        let spec = Arc::new(spec);
        let sessions = self.clone();
        let session = parent.clone();
        let fork = async move {
            let known = match checkpoint {
                Some(id) => Some(parent.find_checkpoint(&id).await?),
                None => None,
            };
            let slots = (0..count).map(|_| sessions.take_slot()).collect::<Result<Vec<_>, _>>()?;
            sessions.check_totals(&spec)?;
            let mut plan = sessions.plan(&spec, &[]).map_err(refuse_override)?;
            let checkpoint = match known {
                Some(checkpoint) => checkpoint,
                None => parent.capture(Purpose::Fork).await?,
            };
            // The parent may have made the account that the fork is to have.
            if let Some(root) = spec.root_index().filter(|_| spec.uid.is_some()) {
                let lowers = checkpoint.layer_snapshots[root].iter().flat_map(|root| &root.lower_layers);
                let own_layers: Vec<_> =
                    lowers.map(|lower| lower.directory().join(execd_layers::UPPER)).collect();
                plan = sessions.plan(&spec, &own_layers)?;
            }
            let build = async |_| {
                let manifest = parent.manifest().for_fork(spec.clone());
                let ready =
                    sessions.obtain(&plan, Some(Fork { checkpoint: &checkpoint, manifest: &manifest })).await;
                ready.map(|ready| (ready, manifest))
            };
            let built: Vec<_> =
                stream::iter(0..count).map(build).buffered(PARALLEL_FORKS).try_collect().await?;
            let mut forks = Vec::new();
            for ((ready, manifest), slot) in built.into_iter().zip(slots) {
                forks.push(sessions.start_session(manifest, plan.clone(), ready, slot).await?);
            }
            Ok(forks)
        };
        Ok(session.run_operation("fork", fork).await?.into_iter().map(Unclaimed::claim).collect())
    }

    async fn start_session(
        &self,
        manifest: Manifest,
        plan: Arc<SessionPlan>,
        ready: ReadySandbox,
        slot: Reservation,
    ) -> Result<Unclaimed, Error> {
        Ok(Unclaimed(Some(Session::start(self.shared.clone(), manifest, plan, ready, slot).await?)))
    }

    /// Gives `session` a new sandbox and empty layers. Its checkpoints stay.
    pub async fn reset(self: &Arc<Self>, session: Session) -> Result<(), Error> {
        session.check_overlay()?;
        let sessions = self.clone();
        let target = session.clone();
        let reset = async move {
            let plan = sessions.plan(session.spec(), &[])?;
            if !session.is_disk_full() {
                let ready = sessions.obtain(&plan, None).await?;
                return session.renew(session.preempt().await?, plan, ready).await;
            }
            let mut admission = session.preempt().await?;
            let reserve = session.release_disk_reserve(&mut admission).await?;
            // Not from the pool, whose refill would use the space up.
            let ready = sessions.factory()?.build(&plan, None, None).await?;
            session.renew(admission, plan, ready).await?;
            OptionFuture::from(reserve.map(DiskReserve::refill)).await;
            Ok(())
        };
        target.run_operation("reset", reset).await
    }

    /// Refuses a checkpoint or fork that this session or this host cannot have.
    pub fn check_branching(&self, session: &Session) -> Result<(), Error> {
        session.check_overlay()?;
        let explain = |cause| Error::NotSupported(format!("checkpoints are unavailable: {cause}"));
        self.capabilities().persist.clone().map_err(explain)
    }

    /// Refuses a session with a stored layer if the stored bytes or the retained sessions are at their
    /// limit. Any such session is retained after a crash, even if its request did not ask for that.
    fn check_totals(&self, spec: &SessionSpec) -> Result<(), Error> {
        if spec.persists() {
            self.shared.check_room()?;
            execd_budget::RETAINED_SESSIONS.check()?;
        }
        Ok(())
    }

    fn factory(&self) -> io::Result<&Factory> {
        self.factory.as_deref().ok_or_else(|| io::Error::other("there is no isolator"))
    }

    /// Room for one more live session.
    fn take_slot(&self) -> Result<Reservation, Error> {
        if self.closing.load(Ordering::Relaxed) {
            return Err(Error::Unavailable("the daemon is shutting down".into()));
        }
        Ok(execd_budget::SESSIONS.try_reserve(1)?)
    }

    /// Drops an image's name. Its sessions go on.
    pub async fn remove_image(&self, uri: &str) -> Result<(), Error> {
        self.images().remove(uri).await?;
        self.release_pooled_images().await;
        Ok(())
    }

    /// Ends the sandboxes that wait on images, so that only sessions keep an image in the store.
    pub async fn release_pooled_images(&self) {
        let pool = self.pool.borrow().clone();
        if let Some(pool) = pool {
            let _ = ask(&pool, pool::Message::ReleaseImages).await;
        }
    }

    /// `own_layers` is as for `ImagePlan::new`.
    fn plan(&self, spec: &SessionSpec, own_layers: &[PathBuf]) -> Result<Arc<SessionPlan>, Error> {
        let plan = self.shared.host.inspect(|host| plan(&self.shared, host, spec, own_layers))?;
        if spec.share_net && plan.key.sandbox_config.container {
            self.peers().watch_every_uid();
        } else if spec.share_net {
            let identity = plan.key.sandbox_config.identity;
            self.peers().watch_uid(if identity.mapped { own_ids().0 } else { identity.uid });
        }
        Ok(Arc::new(plan))
    }

    async fn obtain(&self, plan: &Arc<SessionPlan>, fork: Option<Fork<'_>>) -> Result<ReadySandbox, Error> {
        let factory = self.factory()?;
        let pool = self.pool.borrow().clone();
        let stage = if fork.is_some() { Stage::WarmSandbox } else { Stage::ReadySandbox };
        if let Some(pool) = pool.filter(|_| self.shared.settings.get().pool_size > 0)
            && let Ok(claimed) = ask(&pool, |reply| pool::Message::Claim(plan.clone(), stage, reply)).await
        {
            match claimed {
                Claimed::ReadySandbox(ready) => return Ok(*ready),
                // If it fails, a cold start either works or gives the true cause.
                Claimed::WarmSandbox(warm) => {
                    if let Ok(ready) = factory.build(plan, Some(*warm), fork).await {
                        return Ok(ready);
                    }
                }
                Claimed::Nothing => {}
            }
        }
        factory.build(plan, None, fork).await.map_err(|error| match error {
            // Only init can find out whether the kernel and the filesystems have idmapped mounts.
            Error::Io(error)
                if Failure::from(&error).errno == Some(Errno::OPNOTSUPP.raw_os_error())
                    && plan.layout.first_mapped().is_some() =>
            {
                Error::NotSupported(error.to_string())
            }
            error => error,
        })
    }
}

/// The parent has all that it needs, so a fork that needs more has asked for it.
fn refuse_override(error: Error) -> Error {
    match error {
        Error::NotSupported(cause) => Error::Invalid(format!("the fork is refused: {cause}")),
        other => other,
    }
}
