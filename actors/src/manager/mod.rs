//! The entry point to isolated sessions: start-up, look-up and shutdown.

mod container;
mod create;
mod gc;
mod one_shot;
mod persist;
mod plan;
mod quota;
mod snapshots;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use execd_budget::Counter;
use execd_bwrap::{Bubblewrap, Cgroups, Host, Isolator, Native, Peers, Root};
use execd_conf::{DEFAULT_SECCOMP_PROFILE, IsolatorChoice, LiveSettings, Settings};
use execd_sys::process::Seccomp;
use futures_util::future::OptionFuture;
use ractor::ActorRef;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use self::gc::Gc;
pub use self::one_shot::OneShot;
use self::persist::Probed;
use self::quota::Quota;
use crate::error::Error;
use crate::images::Images;
use crate::periodic::Periodic;
use crate::pool::{self, Capabilities, Factory, Pool};
use crate::session::{Cause, Session, Shared, WorkspaceLocks};
use crate::store::{StoreError, StoreSlot};
use crate::supervisor::Supervisor;

pub struct Sessions {
    pub(crate) shared: Arc<Shared>,
    pub(crate) probed: Arc<Probed>,
    peers: Arc<Peers>,
    images: Images,
    /// Absent where there is no isolator.
    pub(crate) factory: Option<Arc<Factory>>,
    pub(crate) pool: watch::Receiver<Option<ActorRef<pool::Message>>>,
    pub(crate) closing: AtomicBool,
}

/// What all sessions' layers hold.
pub struct LayerBytes {
    /// As last measured.
    pub on_disk: u64,
    pub in_memory: u64,
}

/// The daemon's own files, which sandboxes must not see.
fn private_paths(settings: &Settings) -> Vec<PathBuf> {
    let sources = settings.sources.iter().cloned().chain(settings.registry_auth_file.clone());
    let audit = execd_audit::files(&settings.audit_file).into_iter().filter(|_| settings.audit);
    sources.chain([settings.upper_root.clone()]).chain(settings.log_file.clone()).chain(audit).collect()
}

impl Sessions {
    /// Recovers stored sessions and probes the host. Missing isolation is no error: `capabilities` says why.
    pub async fn start(live: LiveSettings, supervisor: Supervisor) -> io::Result<Self> {
        let settings = live.get();
        crate::spec::limits(&settings, None, None, None).map_err(io::Error::other)?;
        let found = settings.clone();
        let Parts { host, peers, store_slot, mut factory } =
            spawn_blocking(move || find_parts(&found)).await?;
        let shared = Arc::new(Shared {
            settings: live.clone(),
            supervisor: supervisor.clone(),
            registry: Default::default(),
            host,
            store_slot,
            commits: WorkspaceLocks::default(),
            stored_bytes: AtomicU64::new(0),
            watches: Counter::default(),
        });
        let store = match persist::open_store(&shared).await {
            Ok(()) => Ok(()),
            Err(StoreError::Unusable(error)) => Err(error),
            Err(fatal) => return Err(io::Error::other(fatal)),
        };
        let probe = async {
            match &mut factory {
                Ok(factory) => probe_with_fallback(factory, &settings, store).await,
                Err(error) => Capabilities::none(&error.to_string()),
            }
        };
        let fill_reserve = OptionFuture::from(shared.store().map(|store| store.reserve.clone().fill()));
        let (capabilities, _) = tokio::join!(probe, fill_reserve);

        Periodic::start(&supervisor, Gc(shared.clone())).await;
        let for_quota = shared.clone();
        supervisor.keep_running(Arc::new(move || (Quota(for_quota.clone()), ())), Arc::new(drop)).await;
        let (announce, pool) = watch::channel(None);
        let factory = factory.ok().map(Arc::new);
        if let Some(factory) = factory.clone().filter(|_| capabilities.setpriv.is_ok()) {
            let config = pool::Config { factory, settings: live };
            let announce = Arc::new(move |pool| {
                announce.send_replace(Some(pool));
            });
            supervisor.keep_running(Arc::new(move || (Pool, config.clone())), announce).await;
        }
        let probed = Probed::start(capabilities, shared.clone(), factory.clone());
        let images = Images::new(shared.clone());
        Ok(Self { shared, probed, peers, images, factory, pool, closing: false.into() })
    }

    pub fn spill_directory(&self) -> PathBuf {
        self.shared.spill_directory()
    }

    pub fn capabilities(&self) -> Arc<Capabilities> {
        self.probed.get()
    }

    /// Whether a session with the container profile can have more users than one.
    pub fn container_users(&self) -> Result<(), &'static str> {
        container::users()
    }

    pub fn images(&self) -> &Images {
        &self.images
    }

    /// Tells connections from inside sessions apart.
    pub fn peers(&self) -> &Arc<Peers> {
        &self.peers
    }

    pub fn get(&self, id: &str) -> Result<Session, Error> {
        self.shared.registry.find(id).ok_or_else(|| {
            self.capabilities().available().err().map_or_else(|| Error::no_session(id), Error::Unavailable)
        })
    }

    /// Oldest first, retained ones included.
    pub fn list(&self) -> Vec<Session> {
        let mut sessions = self.shared.registry.list();
        sessions.sort_by_key(Session::created_at);
        sessions
    }

    pub fn layer_bytes(&self) -> LayerBytes {
        let registry = &self.shared.registry;
        LayerBytes {
            on_disk: self.shared.lower_bytes() + registry.stored_bytes(),
            in_memory: registry.monitored().iter().map(|session| session.meter().recent_memory_used()).sum(),
        }
    }

    /// Ends every session, lets commits finish, and leaves the persisted layers for the next start.
    pub async fn shut_down(&self) {
        self.closing.store(true, Ordering::Relaxed);
        self.shared.store().iter().for_each(|store| store.images.close());
        let pool = self.pool.borrow().clone();
        if let Some(pool) = pool {
            let _ = pool.stop_and_wait(None, None).await;
        }
        let endings: Vec<_> = self.list().iter().map(|session| session.end(Cause::Shutdown)).collect();
        for ending in endings {
            let _ = ending.await;
        }
        let _no_commit_in_progress = self.shared.commits.lock(vec!["/".into()]).await;
        let Some(store) = self.shared.store() else { return };
        let flush = move || {
            store.images.flush();
            store.flush()
        };
        if let Ok(Err(error)) = spawn_blocking(flush).await {
            tracing::warn!(%error, "the stored layers may not survive a reboot");
        }
    }
}

/// What start-up learns from the host with blocking calls.
struct Parts {
    host: Arc<Host>,
    peers: Arc<Peers>,
    store_slot: StoreSlot,
    factory: io::Result<Factory>,
}

fn find_isolator(settings: &Settings) -> io::Result<Arc<dyn Isolator>> {
    let found = (settings.isolator != IsolatorChoice::Native).then(|| Bubblewrap::find(&settings.bwrap_path));
    match found {
        Some(Ok(bubblewrap)) => return Ok(Arc::new(bubblewrap)),
        Some(Err(error)) if settings.isolator == IsolatorChoice::Bwrap => return Err(error),
        Some(Err(error)) => tracing::info!(%error, "using the native isolator"),
        None => {}
    }
    Ok(Arc::new(Native::default()))
}

/// Under `auto`, a bubblewrap that starts no session gives way to the native isolator. A security module
/// may confine that program, and not the daemon.
async fn probe_with_fallback(
    factory: &mut Factory,
    settings: &Settings,
    store: io::Result<()>,
) -> Capabilities {
    let store = || store.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string()));
    let capabilities = pool::probe(factory, settings, store()).await;
    let native = Native::default();
    match capabilities.available() {
        Err(error)
            if settings.isolator == IsolatorChoice::Auto && factory.isolator.name() != native.name() =>
        {
            tracing::info!(error, "bubblewrap starts no session; using the native isolator");
            factory.isolator = Arc::new(native);
            pool::probe(factory, settings, store()).await
        }
        _ => capabilities,
    }
}

fn load_seccomp(settings: &Settings) -> io::Result<Seccomp> {
    let deny = settings.seccomp_deny.as_deref();
    let profile = &settings.seccomp_profile;
    // The default lies beside the system daemon's secrets, in a directory that other users cannot enter.
    if profile == DEFAULT_SECCOMP_PROFILE
        && profile.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    {
        tracing::warn!(?profile, "the directory is closed to this user, so a filter there does not apply");
        return Seccomp::deny_list(deny);
    }
    Seccomp::new(deny, profile)
}

fn find_parts(settings: &Settings) -> Parts {
    // First, since the stored layers may hold files with subordinate ids.
    if let Err(cause) = container::users() {
        tracing::info!(cause, "sessions with the container profile will have one user");
    }
    if !execd_bwrap::has_small_program() {
        tracing::info!(
            "sandboxes will cost more, since no execd-init of this build and owner lies beside execd"
        );
    }
    let store_slot = StoreSlot::default();
    let host = Arc::new(Host::new(private_paths(settings)));
    let cgroups = Arc::new(Cgroups::find(settings.cgroup_root.as_deref()));
    let peers = Arc::new(Peers::new(cgroups.clone()));
    let factory = find_isolator(settings).and_then(|isolator| {
        let seccomp = load_seccomp(settings)?;
        Ok(Factory {
            isolator,
            container_isolator: Arc::new(Native::for_containers()),
            container_seccomp: seccomp.for_containers(settings.seccomp_deny.as_deref()),
            seccomp,
            shell: Root::Host.find_shell(settings.shell.as_deref()),
            host: host.clone(),
            cgroups,
            store: store_slot.clone(),
        })
    });
    Parts { host, peers, store_slot, factory }
}
