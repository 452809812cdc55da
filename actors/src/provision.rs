//! Gives sessions their sandboxes: on create, fork and reset.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use execd_bwrap::{Access, Base, Bind, Limits, Policy, Workspace};
use execd_conf::{Profile, Settings, UidMode, WorkspaceMode};
use futures_util::{StreamExt, TryStreamExt, stream};
use ractor::rpc::CallResult;
use tokio::task::block_in_place;

use crate::budget::{self, Reservation};
use crate::factory::{Blueprint, Built, Kind};
use crate::pool::{self, Claimed, Stage};
use crate::sessions::Shared;
use crate::store::Manifest;
use crate::{Checkpoint, EnvSpec, Error, Session, SessionSpec, Sessions, identity, metrics};

/// How many forks of one request are built at a time.
const PARALLEL_FORKS: usize = 4;

impl Sessions {
    pub async fn create(self: &Arc<Self>, spec: SessionSpec) -> Result<Session, Error> {
        self.capabilities().check(&spec)?;
        let sessions = self.clone();
        metrics::to_the_end("create", async move {
            let (slot, spec) = (sessions.take_slot()?, Arc::new(spec));
            let blueprint = sessions.blueprint(&spec)?;
            let built = sessions.obtain(&blueprint, None).await?;
            Ok(Session::start(sessions.shared.clone(), Manifest::new(spec), blueprint, built, slot).await?)
        })
        .await
    }

    /// Makes `count` sessions, or none, from a checkpoint of `parent` or else from its present state.
    pub async fn fork(
        self: &Arc<Self>,
        parent: Session,
        checkpoint: Option<String>,
        count: usize,
    ) -> Result<Vec<Session>, Error> {
        self.check_branching(&parent)?;
        let sessions = self.clone();
        metrics::to_the_end("fork", async move {
            let known = match checkpoint {
                Some(id) => Some(parent.find_checkpoint(&id).await?),
                None => None,
            };
            let slots = (0..count).map(|_| sessions.take_slot()).collect::<Result<Vec<_>, _>>()?;
            let blueprint = sessions.blueprint(&parent.manifest().spec)?;
            let checkpoint = match known {
                Some(checkpoint) => checkpoint,
                None => parent.capture(false).await?,
            };
            let builds = stream::iter(0..count).map(|_| sessions.obtain(&blueprint, Some(&checkpoint)));
            let built: Vec<Built> = builds.buffered(PARALLEL_FORKS).try_collect().await?;
            // A new session is recorded after the reply, but a fork has changes to lose from the start.
            // All are recorded before any starts, since this can fail.
            let record = |built: Built| {
                let manifest = parent.manifest().for_fork();
                built.directory.iter().try_for_each(|place| place.record(&manifest))?;
                Ok((built, manifest))
            };
            let recorded = block_in_place(|| built.into_iter().map(record).collect::<io::Result<Vec<_>>>())?;
            let mut forks = Vec::new();
            for ((built, manifest), slot) in recorded.into_iter().zip(slots) {
                let shared = sessions.shared.clone();
                forks.push(Session::start(shared, manifest, blueprint.clone(), built, slot).await?);
            }
            Ok(forks)
        })
        .await
    }

    /// Gives `session` a new sandbox and empty layers. Its checkpoints stay.
    pub async fn reset(self: &Arc<Self>, session: Session) -> Result<(), Error> {
        session.check_overlay()?;
        let sessions = self.clone();
        metrics::to_the_end("reset", async move {
            let blueprint = sessions.blueprint(&session.manifest().spec)?;
            let built = sessions.obtain(&blueprint, None).await?;
            session.renew(blueprint, built).await
        })
        .await
    }

    /// Refuses a checkpoint or fork that this session or this host cannot have.
    pub fn check_branching(&self, session: &Session) -> Result<(), Error> {
        session.check_overlay()?;
        let explain = |cause| Error::NotSupported(format!("checkpoints are unavailable: {cause}"));
        self.capabilities().persist.clone().map_err(explain)
    }

    /// Room for one more live session.
    fn take_slot(&self) -> Result<Reservation, Error> {
        if self.closing.load(Ordering::Relaxed) {
            return Err(Error::Unavailable("the daemon is shutting down".into()));
        }
        budget::SESSIONS.try_reserve(1)
    }

    fn blueprint(&self, spec: &SessionSpec) -> Result<Arc<Blueprint>, Error> {
        if spec.persists() {
            self.shared.check_room()?;
        }
        let blueprint = block_in_place(|| blueprint(&self.shared, spec))?;
        if spec.share_net {
            let identity = blueprint.kind.base.identity;
            self.peers().watch_uid(if identity.mapped { identity::own_ids().0 } else { identity.uid });
        }
        Ok(Arc::new(blueprint))
    }

    async fn obtain(
        &self,
        blueprint: &Arc<Blueprint>,
        parent: Option<&Arc<Checkpoint>>,
    ) -> Result<Built, Error> {
        let factory = self.factory.as_ref().ok_or_else(|| io::Error::other("there is no isolator"))?;
        let (pool, stage) =
            (self.pool.borrow().clone(), if parent.is_some() { Stage::Bare } else { Stage::Built });
        if let Some(pool) = pool.filter(|_| self.shared.settings.get().pool_size > 0)
            && let Ok(CallResult::Success(claimed)) =
                pool.call(|reply| pool::Message::Claim(blueprint.clone(), stage, reply), None).await
        {
            match claimed {
                Claimed::Built(built) => return Ok(*built),
                // If it fails, a cold start either works or gives the true cause.
                Claimed::Bare(bare) => {
                    if let Ok(built) = factory.build(blueprint, Some(*bare), parent).await {
                        return Ok(built);
                    }
                }
                Claimed::Nothing => {}
            }
        }
        factory.build(blueprint, None, parent).await
    }
}

/// The kind of session that a create with no options makes. This blocks.
pub fn default_kind(settings: &Settings) -> Kind {
    let limits = crate::limits(settings, None, None, None).unwrap_or_default();
    Kind { base: base(settings, None, None, UidMode::Setpriv, limits), env: EnvSpec::default() }
}

/// The default kind of sandbox, for this identity and these limits. This blocks.
fn base(settings: &Settings, uid: Option<u32>, gid: Option<u32>, mode: UidMode, limits: Limits) -> Base {
    let (identity, home) = identity::resolve(uid, gid, mode);
    // Scratch files count as memory and outlive their writer. They must leave room for a shell.
    let scratch_bytes = limits
        .memory_bytes
        .map_or(settings.scratch_max_bytes.0, |memory| settings.scratch_max_bytes.ceiling().min(memory / 2));
    Base { share_net: true, share_tmp: false, identity, home, scratch_bytes, limits }
}

/// Checks a request against the host and the allowlists. This blocks.
fn blueprint(shared: &Shared, spec: &SessionSpec) -> Result<Blueprint, Error> {
    let settings = &shared.settings.get();
    let usual = base(settings, spec.uid, spec.gid, spec.uid_mode, spec.limits);
    let base = Base { share_net: spec.share_net, share_tmp: spec.profile == Profile::Balanced, ..usual };
    let access = |mode| match mode {
        WorkspaceMode::Rw => Access::ReadWrite,
        WorkspaceMode::Overlay => Access::CopyOnWrite,
        WorkspaceMode::Ro => Access::ReadOnly,
    };
    let workspaces: Vec<_> = spec
        .mounts
        .iter()
        .map(|mount| Workspace { path: mount.path.clone(), access: access(mount.mode) })
        .collect();
    let writable = spec.extra_writable.iter().flatten().map(|path| Bind {
        source: path.clone(),
        target: path.clone(),
        writable: true,
    });
    let binds = spec.binds.iter().flatten().map(|bind| Bind {
        source: bind.source.clone(),
        target: bind.dest.clone().unwrap_or_else(|| bind.source.clone()),
        writable: bind.readonly != Some(true),
    });
    let hidden = [&settings.tenant_roots[..], &spec.hide].concat();
    let policy = Policy {
        workspaces: settings.allowed_workspaces.as_deref(),
        writable: &settings.allowed_writable,
        hidden: &hidden,
    };
    Ok(Blueprint {
        layout: shared.host.lay_out(
            &policy,
            &base,
            &workspaces,
            &writable.chain(binds).collect::<Vec<_>>(),
        )?,
        kind: Kind { base, env: spec.env.clone() },
        persist: spec.mounts.iter().map(|mount| mount.persist).collect(),
        layer_max_bytes: spec.layer_max_bytes,
    })
}
