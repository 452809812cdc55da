//! Finds what this host can do, by building a real session for each feature and running code in it.

use std::io;
use std::path::Path;
use std::sync::Arc;

use execd_bwrap::{Access, Controller, Limits, Policy, SandboxConfig, Workspace};
use execd_conf::{Settings, UidMode};
use execd_network::RelaySockets;
use execd_shell::{Ending, Script};
use execd_sys::process::own_ids;
use rustix::fs::statfs;
use tokio::task::{block_in_place, spawn_blocking};

use super::factory::{Factory, ReadySandbox, SessionPlan};
use super::key::{self, SandboxKey};
use super::obstacle;
use crate::error::Error;
use crate::spec::{EnvSpec, SessionSpec};

const OVERLAYFS_MAGIC: rustix::fs::FsWord = 0x794c_7630;
const NOBODY: u32 = 65534;
const TRIAL_LIMITS: Limits = Limits { memory_bytes: Some(256 << 20), millicpus: Some(1000), pids: Some(64) };

/// Whether something works, and if not, why.
pub type Support = Result<(), String>;

#[derive(Clone, Debug)]
pub struct Capabilities {
    /// Its name and version.
    pub isolator: Option<(&'static str, String)>,
    pub seccomp_profile_sha256: Option<String>,
    pub setpriv: Support,
    pub userns: Support,
    /// Whether `setpriv` can take ids other than the daemon's.
    pub identity_switch: Support,
    /// Whether each uid mode works with a private network.
    pub setpriv_net: Support,
    pub userns_net: Support,
    /// Whether a private network can have a way out.
    pub network: Support,
    pub overlay: Support,
    pub persist: Support,
    /// Whether `persist` failed because the disk is full, and so may work later.
    pub persist_lacks_space: bool,
    pub memory_limit: Support,
    pub cpu_limit: Support,
    pub pids_limit: Support,
}

impl Capabilities {
    pub(crate) fn none(cause: &str) -> Self {
        let no = || Err(cause.to_owned());
        Self {
            isolator: None,
            seccomp_profile_sha256: None,
            setpriv: no(),
            userns: no(),
            identity_switch: no(),
            setpriv_net: no(),
            userns_net: no(),
            network: no(),
            overlay: no(),
            persist: no(),
            persist_lacks_space: false,
            memory_limit: no(),
            cpu_limit: no(),
            pids_limit: no(),
        }
    }

    pub fn available(&self) -> Support {
        self.setpriv.clone().or_else(|cause| self.userns.clone().or(Err(cause)))
    }

    /// The uid mode in which layers are probed.
    pub(crate) fn uid_mode(&self) -> UidMode {
        working_mode(&self.setpriv)
    }

    pub(crate) fn set_persist(&mut self, probed: io::Result<()>) {
        self.persist_lacks_space = self.overlay.is_ok() && probed.as_ref().is_err_and(is_lack_of_space);
        self.persist = probed.map_err(|error| error.to_string());
    }

    /// What does not work, each with its cause.
    pub fn shortcomings(&self) -> Vec<String> {
        if let Err(cause) = self.available() {
            return vec![cause];
        }
        self.features().iter().filter_map(Feature::shortcoming).collect()
    }

    fn features(&self) -> [Feature<'_>; 11] {
        let feature =
            |name, support, is_needed: fn(&SessionSpec) -> bool| Feature { name, support, is_needed };
        [
            feature("uid_mode setpriv", &self.setpriv, uses_setpriv),
            feature("uid_mode userns", &self.userns, |spec| !uses_setpriv(spec)),
            feature("a uid or gid other than the daemon's under setpriv", &self.identity_switch, |spec| {
                // Without root, a container's ids are those of its own user namespace.
                let has_host_ids =
                    spec.profile != execd_conf::Profile::Container || execd_sys::fs::may_mount();
                uses_setpriv(spec) && has_other_ids(spec) && has_host_ids
            }),
            feature("share_net: false under setpriv", &self.setpriv_net, |spec| {
                uses_setpriv(spec) && !spec.share_net
            }),
            feature("share_net: false under userns", &self.userns_net, |spec| {
                !uses_setpriv(spec) && !spec.share_net
            }),
            feature("network", &self.network, |spec| spec.network.is_some()),
            feature("workspace mode overlay", &self.overlay, |spec| {
                spec.mounts.iter().any(|mount| mount.mode == execd_conf::WorkspaceMode::Overlay)
            }),
            feature("persist", &self.persist, SessionSpec::persists),
            feature("limits.memory_bytes", &self.memory_limit, |spec| spec.limits.memory_bytes.is_some()),
            feature("limits.cpus", &self.cpu_limit, |spec| spec.limits.millicpus.is_some()),
            feature("limits.pids", &self.pids_limit, |spec| spec.limits.pids.is_some()),
        ]
    }

    /// Refuses a session that needs what this host lacks. There is no fallback to less isolation.
    pub(crate) fn check(&self, spec: &SessionSpec) -> Result<(), Error> {
        self.available().map_err(Error::Unavailable)?;
        let mut needed = self.features().into_iter().filter(|feature| (feature.is_needed)(spec));
        needed
            .find_map(|feature| feature.shortcoming())
            .map_or(Ok(()), |cause| Err(Error::NotSupported(cause)))
    }
}

/// Something that a session may ask for and a host may lack.
struct Feature<'a> {
    name: &'static str,
    support: &'a Support,
    is_needed: fn(&SessionSpec) -> bool,
}

impl Feature<'_> {
    fn shortcoming(&self) -> Option<String> {
        self.support.as_ref().err().map(|cause| format!("{} is unavailable: {cause}", self.name))
    }
}

fn uses_setpriv(spec: &SessionSpec) -> bool {
    spec.uid_mode == UidMode::Setpriv
}

fn has_other_ids(spec: &SessionSpec) -> bool {
    let (own_uid, own_gid) = own_ids();
    spec.uid.is_some_and(|uid| uid != own_uid) || spec.gid.is_some_and(|gid| gid != own_gid)
}

fn working_mode(setpriv: &Support) -> UidMode {
    if setpriv.is_ok() { UidMode::Setpriv } else { UidMode::Userns }
}

fn is_lack_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// The options of a session that is built to see whether they work.
#[derive(Clone, Copy)]
struct Trial {
    mode: UidMode,
    uid: Option<u32>,
    share_net: bool,
    access: Access,
    persist: bool,
    limits: Limits,
}

impl Trial {
    fn plain(mode: UidMode) -> Self {
        let limits = Limits::default();
        Self { mode, uid: None, share_net: true, access: Access::ReadOnly, persist: false, limits }
    }
}

/// `store` says whether there is a state directory.
pub async fn probe(factory: &Factory, settings: &Settings, store: io::Result<()>) -> Capabilities {
    let attempt = async |trial| {
        try_session(factory, settings, trial).await.map(drop).map_err(|error| error.to_string())
    };
    // If a mode works with a private network, it works without one too.
    let attempt_mode = async |mode| {
        let plain = Trial::plain(mode);
        let net = attempt(Trial { share_net: false, ..plain }).await;
        (if net.is_ok() { Ok(()) } else { attempt(plain).await }, net)
    };
    let ((setpriv, setpriv_net), (userns, userns_net)) =
        tokio::join!(attempt_mode(UidMode::Setpriv), attempt_mode(UidMode::Userns));

    let isolator = Some((factory.isolator.name(), factory.isolator.version().into()));
    let seccomp_profile_sha256 = factory.seccomp.profile_sha256().map(Into::into);
    if let (Err(cause), Err(_)) = (&setpriv, &userns) {
        let cause = block_in_place(|| obstacle::explain(cause));
        return Capabilities { isolator, seccomp_profile_sha256, ..Capabilities::none(&cause) };
    }

    let mode = working_mode(&setpriv);
    let overlaid = Trial { access: Access::CopyOnWrite, ..Trial::plain(mode) };
    let (network, identity_switch, overlay, persist, [memory_limit, cpu_limit, pids_limit]) = tokio::join!(
        try_network(factory, settings, Trial { share_net: false, access: Access::ReadOnly, ..overlaid }),
        async {
            if !execd_sys::fs::may_mount() {
                return Err("the daemon is not root with CAP_SYS_ADMIN; use uid_mode userns".into());
            }
            attempt(Trial { mode: UidMode::Setpriv, uid: Some(NOBODY), access: Access::ReadOnly, ..overlaid })
                .await
        },
        attempt(overlaid),
        persist(factory, settings, mode, store),
        try_limits(factory, settings, mode),
    );
    let mut capabilities = Capabilities {
        isolator,
        seccomp_profile_sha256,
        setpriv,
        userns,
        identity_switch,
        setpriv_net,
        userns_net,
        network,
        overlay,
        persist: Ok(()),
        persist_lacks_space: false,
        memory_limit,
        cpu_limit,
        pids_limit,
    };
    capabilities.set_persist(persist);
    capabilities
}

/// Whether layers can be stored. `store` says whether there is a state directory.
pub async fn persist(
    factory: &Factory,
    settings: &Settings,
    mode: UidMode,
    store: io::Result<()>,
) -> io::Result<()> {
    store?;
    let root = settings.upper_root.clone();
    if spawn_blocking(move || statfs(root)).await?.is_ok_and(|fs| fs.f_type == OVERLAYFS_MAGIC) {
        let cause = format!("upper_root {:?} is on an overlay; mount a volume there", settings.upper_root);
        return Err(io::Error::other(cause));
    }
    // Not every step reports an errno, so the disk is asked, also beforehand in case it is freed meanwhile.
    let is_disk_full = || factory.store.get().is_some_and(|store| store.reserve.is_disk_full());
    let was_full = is_disk_full();
    let trial = Trial { access: Access::CopyOnWrite, persist: true, ..Trial::plain(mode) };
    match try_session(factory, settings, trial).await {
        Ok(_) => Ok(()),
        Err(Error::Io(error)) if is_lack_of_space(&error) => Err(error),
        Err(error) if was_full || is_disk_full() => {
            Err(io::Error::new(io::ErrorKind::StorageFull, format!("the disk is full: {error}")))
        }
        Err(error) => Err(io::Error::other(error)),
    }
}

/// Memory, CPU and processes. The right to make a cgroup is not the right to move a process into it.
async fn try_limits(factory: &Factory, settings: &Settings, mode: UidMode) -> [Support; 3] {
    let attempt = async |[memory, cpu, pids]: [bool; 3]| {
        let limits = Limits {
            memory_bytes: TRIAL_LIMITS.memory_bytes.filter(|_| memory),
            millicpus: TRIAL_LIMITS.millicpus.filter(|_| cpu),
            pids: TRIAL_LIMITS.pids.filter(|_| pids),
        };
        let ready = try_session(factory, settings, Trial { limits, ..Trial::plain(mode) }).await;
        // Its cgroups go with it, and a daemon that is killed right after its start should leave none.
        let gone = ready.map_err(|error| error.to_string())?.launcher.executor().gone();
        gone.await;
        Support::Ok(())
    };
    let mut found =
        [Controller::Memory, Controller::Cpu, Controller::Pids].map(|kind| factory.cgroups.support(kind));
    let offered = found.each_ref().map(Result::is_ok);
    if offered.contains(&true) && attempt(offered).await.is_err() {
        for (index, support) in found.iter_mut().enumerate().filter(|(_, support)| support.is_ok()) {
            *support = attempt(std::array::from_fn(|other| other == index)).await;
        }
    }
    found
}

/// The kernel checks the redirect's rules as they are added, so this needs no traffic.
async fn try_network(factory: &Factory, settings: &Settings, trial: Trial) -> Support {
    let ready = try_session(factory, settings, trial).await.map_err(|error| error.to_string())?;
    RelaySockets::open(&**ready.launcher.executor()).await.map(drop).map_err(|error| error.to_string())
}

async fn try_session(factory: &Factory, settings: &Settings, trial: Trial) -> Result<ReadySandbox, Error> {
    // The shell's own directory always exists, and neither mode can change it.
    let workspace = Workspace {
        path: factory.shell.parent().unwrap_or(Path::new("/bin")).into(),
        access: trial.access,
        map_owner: false,
    };
    let usual =
        block_in_place(|| key::sandbox_config(settings, trial.uid, trial.uid, trial.mode, trial.limits));
    let sandbox_config = SandboxConfig { share_net: trial.share_net, ..usual };
    let policy = Policy { workspaces: None, writable: &[], volumes: None, hidden: &[] };
    let workspaces = [workspace];
    let layout = factory.host.inspect(|host| host.lay_out(&policy, &sandbox_config, &workspaces, &[]))?;
    let plan = SessionPlan {
        key: SandboxKey { sandbox_config, env: EnvSpec::default(), moves_cache: false, in_repository: false },
        layout,
        persist: vec![trial.persist],
        layer_max_bytes: 1 << 20,
        image: None,
        snapshot: None,
        lazy_shell: false,
    };
    let mut ready = factory.build(&Arc::new(plan), None, None).await?;
    let code = if trial.access == Access::CopyOnWrite { ": >execd-probe" } else { ":" };
    let shell = ready.shell.as_mut().expect("the trial's shell is not lazy");
    shell.settle().await;
    if !shell.is_ready() {
        return Err(io::Error::other(format!("the shell {:?} does not start", factory.shell)).into());
    }
    let _output = shell.begin(&mut Script { code: code.into(), ..Script::default() }).await?;
    match shell.finished().await {
        Ending::Exit(0) => Ok(ready),
        ending => Err(io::Error::other(format!("a test run ended with {ending:?}")).into()),
    }
}
