//! The entry point to isolated sessions: start-up, create, look-up and shutdown.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use dashmap::DashMap;
use execd_bwrap::{Access, Base, Bind, Bubblewrap, Cgroups, Host, Limits, Peers, Policy, Seccomp, Workspace};
use execd_conf::{Profile, Settings, UidMode, WorkspaceMode};
use ractor::ActorRef;
use ractor::rpc::CallResult;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::factory::{Blueprint, Built, Factory, Kind};
use crate::gc::Gc;
use crate::pool::{self, Claimed, Pool};
use crate::quota::Quota;
use crate::session::Cause;
use crate::slots::{Slot, Slots};
use crate::store::{Manifest, Store, StoreError};
use crate::workspace_locks::WorkspaceLocks;
use crate::{Capabilities, EnvSpec, Error, LiveSettings, Session, SessionSpec, Supervisor};
use crate::{identity, metrics, probe, shell};

/// What every session and housekeeping actor can reach.
pub struct Shared {
    pub settings: LiveSettings,
    pub supervisor: Supervisor,
    pub registry: DashMap<Uuid, Session>,
    pub host: Arc<Host>,
    pub store: Option<Arc<Store>>,
    pub commits: WorkspaceLocks,
    /// The size of all layers on disk, as last measured.
    pub stored_bytes: AtomicU64,
}

impl Shared {
    /// Where long logs go.
    pub fn spill_directory(&self) -> PathBuf {
        self.store.as_ref().map_or_else(std::env::temp_dir, |store| store.path().into())
    }
}

pub struct Sessions {
    shared: Arc<Shared>,
    capabilities: Capabilities,
    peers: Arc<Peers>,
    /// Absent where there is no isolator.
    factory: Option<Arc<Factory>>,
    pool: watch::Receiver<Option<ActorRef<pool::Message>>>,
    /// One for each live session.
    slots: Slots,
    closing: AtomicBool,
}

/// What all sessions' layers hold.
#[derive(Default)]
pub struct LayerBytes {
    /// As last measured.
    pub on_disk: u64,
    pub in_memory: u64,
}

/// The daemon's own files.
fn private_paths(settings: &Settings) -> Vec<PathBuf> {
    let sources = settings.sources.iter().cloned();
    let audit = execd_bwrap::audit::files(&settings.audit_file).into_iter().filter(|_| settings.audit);
    sources.chain([settings.upper_root.clone()]).chain(settings.log_file.clone()).chain(audit).collect()
}

impl Sessions {
    /// Recovers stored sessions and probes the host. Missing isolation is no error: `capabilities` says why.
    pub async fn start(live: LiveSettings, supervisor: Supervisor) -> io::Result<Self> {
        let settings = live.get();
        crate::limits(&settings, None, None, None).map_err(io::Error::other)?;
        let found = settings.clone();
        let Parts { host, peers, store, factory } = spawn_blocking(move || find_parts(&found)).await??;
        let has_store = store.as_ref().map(drop).map_err(ToString::to_string);
        let shared = Arc::new(Shared {
            settings: live.clone(),
            supervisor: supervisor.clone(),
            registry: DashMap::new(),
            host,
            store: store.ok(),
            commits: WorkspaceLocks::default(),
            stored_bytes: AtomicU64::new(0),
        });
        if let Some(store) = shared.store.clone() {
            let retention = settings.retain.0;
            for stored in spawn_blocking(move || store.recover(retention)).await?? {
                Session::revive(shared.clone(), stored, "the daemon restarted").await?;
            }
        }
        let capabilities = match &factory {
            Ok(factory) => probe::probe(factory, &settings, has_store).await,
            Err(error) => Capabilities::none(&error.to_string()),
        };

        let (for_gc, for_quota) = (shared.clone(), shared.clone());
        supervisor.keep_running(Arc::new(move || (Gc(for_gc.clone()), ())), Arc::new(drop)).await;
        supervisor.keep_running(Arc::new(move || (Quota(for_quota.clone()), ())), Arc::new(drop)).await;
        let (announce, pool) = watch::channel(None);
        let factory = factory.ok().map(Arc::new);
        if let Some(factory) = factory.clone().filter(|_| capabilities.setpriv.is_ok()) {
            let config = pool::Config { factory, settings: live };
            let announce = Arc::new(move |pool| drop(announce.send_replace(Some(pool))));
            supervisor.keep_running(Arc::new(move || (Pool, config.clone())), announce).await;
        }
        Ok(Self {
            shared,
            capabilities,
            peers,
            factory,
            pool,
            slots: Slots::default(),
            closing: false.into(),
        })
    }

    pub fn spill_directory(&self) -> PathBuf {
        self.shared.spill_directory()
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Tells connections from inside sessions apart.
    pub fn peers(&self) -> &Arc<Peers> {
        &self.peers
    }

    pub fn get(&self, id: &str) -> Result<Session, Error> {
        let found =
            id.parse().ok().and_then(|id: Uuid| self.shared.registry.get(&id).map(|entry| entry.clone()));
        found.ok_or_else(|| {
            self.capabilities.available().err().map_or_else(|| Error::no_session(id), Error::Unavailable)
        })
    }

    /// Oldest first, retained ones included.
    pub fn list(&self) -> Vec<Session> {
        let mut sessions: Vec<_> = self.shared.registry.iter().map(|entry| entry.clone()).collect();
        sessions.sort_by_key(Session::created_at);
        sessions
    }

    pub fn layer_bytes(&self) -> LayerBytes {
        self.shared.registry.iter().fold(LayerBytes::default(), |sum, session| LayerBytes {
            on_disk: sum.on_disk + session.meter().stored_bytes(),
            in_memory: sum.in_memory + session.meter().memory_used(),
        })
    }

    pub async fn create(self: &Arc<Self>, spec: SessionSpec) -> Result<Session, Error> {
        self.capabilities.check(&spec)?;
        // In a task, so that a client who leaves cannot stop it half way.
        let sessions = self.clone();
        tokio::spawn(async move { metrics::timed("create", sessions.create_checked(Arc::new(spec))).await })
            .await?
    }

    /// Room for one more live session.
    fn take_slot(&self) -> Result<Slot, Error> {
        if self.closing.load(Ordering::Relaxed) {
            return Err(Error::Unavailable("the daemon is shutting down".into()));
        }
        let limit = self.shared.settings.get().max_sessions;
        let full = || Error::TooMany(format!("max_sessions ({limit}) is reached; delete a session first"));
        self.slots.take(limit).ok_or_else(full)
    }

    async fn create_checked(&self, spec: Arc<SessionSpec>) -> Result<Session, Error> {
        let slot = self.take_slot()?;
        let total = self.shared.settings.get().upper_total_max_bytes.ceiling();
        if spec.persists() && self.shared.stored_bytes.load(Ordering::Relaxed) >= total {
            return Err(io::Error::other(format!(
                "the stored layers have reached upper_total_max_bytes ({total})"
            ))
            .into());
        }
        let (shared, requested) = (self.shared.clone(), spec.clone());
        let blueprint = Arc::new(spawn_blocking(move || blueprint(&shared, &requested)).await??);
        if spec.share_net {
            let identity = blueprint.kind.base.identity;
            self.peers.watch_uid(if identity.mapped { identity::own_ids().0 } else { identity.uid });
        }
        let (built, manifest) = (self.obtain(&blueprint).await?, Manifest::new(spec));
        execd_bwrap::audit::label(&built.launcher.sandbox, built.id);
        Ok(Session::start(self.shared.clone(), manifest, blueprint, built, slot).await?)
    }

    async fn obtain(&self, blueprint: &Arc<Blueprint>) -> io::Result<Built> {
        let factory = self.factory.as_ref().expect("capabilities allow no session without a factory");
        let pool = self.pool.borrow().clone();
        if let Some(pool) = pool.filter(|_| self.shared.settings.get().pool_size > 0)
            && let Ok(CallResult::Success(claimed)) =
                pool.call(|reply| pool::Message::Claim(blueprint.clone(), reply), None).await
        {
            match claimed {
                Claimed::Built(built) => return Ok(*built),
                // If it fails, a cold start either works or gives the true cause.
                Claimed::Bare(bare) => {
                    if let Ok(built) = factory.build(blueprint, Some(*bare)).await {
                        return Ok(built);
                    }
                }
                Claimed::Nothing => {}
            }
        }
        factory.build(blueprint, None).await
    }

    /// Ends every session, lets commits finish, and leaves the persisted layers for the next start.
    pub async fn shut_down(&self) {
        self.closing.store(true, Ordering::Relaxed);
        let pool = self.pool.borrow().clone();
        if let Some(pool) = pool {
            drop(pool.stop_and_wait(None, None).await);
        }
        let endings: Vec<_> = self.list().iter().map(|session| session.end(Cause::Shutdown)).collect();
        for ending in endings {
            drop(ending.await);
        }
        let _no_commit_in_progress = self.shared.commits.lock(vec!["/".into()]).await;
        if let Some(store) = self.shared.store.clone()
            && let Ok(Err(error)) = spawn_blocking(move || store.flush()).await
        {
            tracing::warn!(%error, "the stored layers may not survive a reboot");
        }
    }
}

struct Parts {
    host: Arc<Host>,
    peers: Arc<Peers>,
    store: io::Result<Arc<Store>>,
    factory: io::Result<Factory>,
}

fn find_parts(settings: &Settings) -> io::Result<Parts> {
    let store = match Store::open(&settings.upper_root) {
        Ok(store) => Ok(Arc::new(store)),
        Err(StoreError::Unusable(error)) => Err(error),
        Err(foreign) => return Err(io::Error::other(foreign)),
    };
    let host = Arc::new(Host::new(private_paths(settings)));
    let cgroups = Arc::new(Cgroups::find(settings.cgroup_root.as_deref()));
    let peers = Arc::new(Peers::new(cgroups.clone()));
    let factory = Bubblewrap::find(&settings.bwrap_path).and_then(|isolator| {
        Ok(Factory {
            isolator: Arc::new(isolator),
            seccomp: Seccomp::new(settings.seccomp_deny.as_deref(), &settings.seccomp_profile)?,
            shell: shell::find_program(settings.shell.as_deref()),
            host: host.clone(),
            cgroups,
            store: store.as_ref().ok().cloned(),
        })
    });
    Ok(Parts { host, peers, store, factory })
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
