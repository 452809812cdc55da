//! Gives sessions their sandboxes: on create, fork and reset.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use execd_api::isolated::CreateRequest;
use execd_budget::Reservation;
use execd_bwrap::{Access, Policy, SandboxConfig, Workspace};
use execd_conf::{Profile, WorkspaceMode};
use execd_sys::Failure;
use execd_sys::process::own_ids;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::Sessions;
use crate::ask::ask;
use crate::error::Error;
use crate::metrics;
use crate::pool::{
    self, Checkpoint, Claimed, Factory, ImagePlan, ReadySandbox, SandboxKey, SessionPlan, SnapshotPlan,
    Stage, image_config, sandbox_config,
};
use crate::session::{Cause, Purpose, Session, Shared};
use crate::spec::{self, EnvSpec, RequestError, SessionImage, SessionSpec, caches};
use crate::store::{DiskReserve, Manifest};

/// How many forks of one request are built at a time.
const PARALLEL_FORKS: usize = 4;

/// A new session whose id the client does not have yet. Dropping this deletes it, since no one else could.
struct Unclaimed(Option<Session>);

impl Unclaimed {
    fn claim(mut self) -> Session {
        self.0.take().expect("only this takes the session")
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
            let builds = stream::iter(0..count).map(|_| sessions.obtain(&plan, Some(&checkpoint)));
            let ready: Vec<ReadySandbox> = builds.buffered(PARALLEL_FORKS).try_collect().await?;
            // A fork starts with changes that a crash could lose, so its manifest is written before the
            // reply. That can fail, so all manifests are written before any fork starts.
            let record = |ready: ReadySandbox| {
                let manifest = parent.manifest().for_fork(spec.clone());
                ready.directory.iter().try_for_each(|directory| directory.record(&manifest))?;
                Ok((ready, manifest))
            };
            let recorded = block_in_place(|| ready.into_iter().map(record).collect::<io::Result<Vec<_>>>())?;
            let mut forks = Vec::new();
            for ((ready, manifest), slot) in recorded.into_iter().zip(slots) {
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
        let plan = block_in_place(|| plan(&self.shared, spec, own_layers))?;
        if spec.share_net && plan.key.sandbox_config.container {
            self.peers().watch_every_uid();
        } else if spec.share_net {
            let identity = plan.key.sandbox_config.identity;
            self.peers().watch_uid(if identity.mapped { own_ids().0 } else { identity.uid });
        }
        Ok(Arc::new(plan))
    }

    async fn obtain(
        &self,
        plan: &Arc<SessionPlan>,
        parent: Option<&Arc<Checkpoint>>,
    ) -> Result<ReadySandbox, Error> {
        let factory = self.factory()?;
        let pool = self.pool.borrow().clone();
        let stage = if parent.is_some() { Stage::WarmSandbox } else { Stage::ReadySandbox };
        if let Some(pool) = pool.filter(|_| self.shared.settings.get().pool_size > 0)
            && let Ok(claimed) = ask(&pool, |reply| pool::Message::Claim(plan.clone(), stage, reply)).await
        {
            match claimed {
                Claimed::ReadySandbox(ready) => return Ok(*ready),
                // If it fails, a cold start either works or gives the true cause.
                Claimed::WarmSandbox(warm) => {
                    if let Ok(ready) = factory.build(plan, Some(*warm), parent).await {
                        return Ok(ready);
                    }
                }
                Claimed::Nothing => {}
            }
        }
        factory.build(plan, None, parent).await.map_err(|error| match error {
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

/// Checks a request against the host and the allowlists. This blocks.
fn plan(shared: &Shared, spec: &SessionSpec, own_layers: &[PathBuf]) -> Result<SessionPlan, Error> {
    let settings = &shared.settings.get();
    let (image, usual) = match &spec.image {
        Some(image) => {
            let store = shared.store().ok_or_else(|| io::Error::other("there is no state directory"))?;
            let image = image.stored().ok_or_else(|| io::Error::other("the session's image is missing"))?;
            let (plan, user) = ImagePlan::new(&store, spec, image, own_layers)?;
            (Some(plan), image_config(settings, user, spec.uid_mode, spec.limits))
        }
        None => (None, sandbox_config(settings, spec.uid, spec.gid, spec.uid_mode, spec.limits)),
    };
    let mut sandbox_config =
        SandboxConfig { share_net: spec.share_net, share_tmp: spec.profile == Profile::Balanced, ..usual };
    sandbox_config.name_server = spec.network.as_ref().map(|_| execd_network::NAME_SERVER);
    if spec.profile == Profile::Container {
        super::container::configure(&mut sandbox_config, spec, settings)?;
    }
    let access = |mode| match mode {
        WorkspaceMode::Rw => Access::ReadWrite,
        WorkspaceMode::Overlay => Access::CopyOnWrite,
        WorkspaceMode::Ro => Access::ReadOnly,
    };
    let workspaces: Vec<_> = spec
        .mounts
        .iter()
        .enumerate()
        .map(|(index, mount)| Workspace {
            path: mount.path.clone(),
            access: if spec.is_stored(index) { Access::Stored } else { access(mount.mode) },
            map_owner: mount.map_owner,
        })
        .collect();
    let binds: Vec<_> = spec.host_binds().map(|(bind, _)| bind).collect();
    let hidden = [&settings.tenant_roots[..], &spec.hide].concat();
    let volumes = shared.store().map(|store| store.volumes());
    let policy = Policy {
        volumes: volumes.as_deref(),
        workspaces: settings.allowed_workspaces.as_deref(),
        writable: &settings.allowed_writable,
        hidden: &hidden,
    };
    let mut layout = shared.host.lay_out(&policy, &sandbox_config, &workspaces, &binds)?;
    let snapshot = SnapshotPlan::of(spec)?;
    for (index, _) in spec.mounts.iter().enumerate().filter(|(_, mount)| mount.map_owner) {
        if let Some([top, ..]) = snapshot.as_ref().and_then(|snapshot| snapshot.directories(index)) {
            layout.map_stored_owner(index, &top.metadata()?, &sandbox_config);
        }
    }
    let is_hosts_root = || execd_sys::fs::may_mount() && execd_sys::user_namespace::is_initial();
    if let Some(path) = layout.first_mapped().filter(|_| !is_hosts_root()) {
        return Err(Error::NotSupported(format!(
            "map_owner is unavailable for {path:?}, which has another owner: the daemon is not root with \
             CAP_SYS_ADMIN on the host"
        )));
    }
    let key = if image.is_some() {
        layout.hide_in_image(&spec.hide);
        // The variables are in the image's plan, so that one warm sandbox serves every image.
        SandboxKey { sandbox_config, env: EnvSpec::default(), moves_cache: false, in_repository: false }
    } else {
        let caches = caches::to_overlay(&sandbox_config, &spec.env);
        let in_repository = shared.host.imply(&mut layout, &policy, &sandbox_config, &caches);
        let moves_cache = caches::must_move_to_home(&sandbox_config, &spec.env, Some(&layout));
        SandboxKey { sandbox_config, env: spec.env.clone(), moves_cache, in_repository }
    };
    Ok(SessionPlan {
        layout,
        key,
        lazy_shell: spec.lazy_shell || image.as_ref().is_some_and(|image| image.shell.is_none()),
        image,
        snapshot,
        persist: spec.mounts.iter().map(|mount| mount.persist).collect(),
        layer_max_bytes: spec.layer_max_bytes,
    })
}
