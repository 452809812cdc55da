//! A create request with its defaults filled in. It is stored with the session's layers, so its
//! fields are part of the state directory's format: add only fields that have a default.

pub(crate) mod caches;
mod defaults;
mod fork;
pub mod identity;
mod image;
mod limits;
mod network;
mod request;
mod snapshot;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_api::isolated::Labels;
use execd_api::network::NetworkPolicy;
use execd_bwrap::{Bind, Limits};
use execd_conf::{EnvMode, Profile, UidMode, WorkspaceMode};
use serde::{Deserialize, Serialize};

pub use self::defaults::{Defaults, RequestForm};
pub use self::fork::for_fork;
pub use self::image::SessionImage;
pub use self::limits::limits;
pub use self::request::{RequestError, from_request, seconds};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionSpec {
    pub profile: Profile,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<SessionImage>,
    /// The snapshot from which it began, named by its id. If that has an image, `image` holds it too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SessionImage>,
    /// The first is the workspace. With an image, the one at `/` is the overlay on it.
    pub mounts: Vec<MountSpec>,
    pub extra_writable: Option<Vec<PathBuf>>,
    pub binds: Option<Vec<StoredBind>>,
    pub share_net: bool,
    /// The policy with which its private network began. `Session::network_policy` has the present one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkPolicy>,
    pub env: EnvSpec,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub uid_mode: UidMode,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub hide: Vec<PathBuf>,
    /// The most that the session's layers may hold together.
    pub layer_max_bytes: u64,
    /// How long persisted layers outlive the session. Without it, they go when it is deleted.
    pub retain: Option<Duration>,
    /// Zero means none, here and in `run_timeout`.
    pub idle_timeout: Duration,
    pub run_timeout: Duration,
    /// Whether the main shell starts only when a run needs it.
    #[serde(skip)]
    pub lazy_shell: bool,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl SessionSpec {
    pub fn persists(&self) -> bool {
        self.mounts.iter().any(|mount| mount.persist)
    }

    /// The index in `mounts` of the overlay on its image.
    pub fn root_index(&self) -> Option<usize> {
        self.image.as_ref().and_then(|_| self.mounts.iter().position(|mount| mount.path == Path::new("/")))
    }

    /// Every bind, in the layout's order, and whether the file routes serve it. `extra_writable` is for
    /// the shell alone.
    pub(crate) fn host_binds(&self) -> impl Iterator<Item = (Bind, bool)> {
        let in_place = |path: &PathBuf| Bind { source: path.clone(), target: path.clone(), writable: true };
        let binds = self.binds.iter().flatten().map(|bind| Bind {
            source: bind.source.clone(),
            target: bind.dest.as_ref().unwrap_or(&bind.source).clone(),
            writable: bind.readonly != Some(true),
        });
        let extra_writable = self.extra_writable.iter().flatten().map(in_place);
        extra_writable.map(|bind| (bind, false)).chain(binds.map(|bind| (bind, true)))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountSpec {
    pub path: PathBuf,
    pub mode: WorkspaceMode,
    /// Whether it is an overlay whose layer is on disk.
    pub persist: bool,
    /// Whether the files of its directory's owner show as the session's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub map_owner: bool,
    /// Whether it is an overlay on the session's snapshot, and not on the host's directory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_snapshot: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredBind {
    pub source: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dest: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readonly: Option<bool>,
}

/// Which of the daemon's variables a session gets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvSpec {
    pub mode: EnvMode,
    pub keys: Vec<String>,
    /// Whether `deny` also covers every name that suggests a credential.
    pub filter_secrets: bool,
    /// These come over all others. They may be secrets, so they are not stored.
    #[serde(skip)]
    pub variables: BTreeMap<String, String>,
}

impl Default for EnvSpec {
    fn default() -> Self {
        Self { mode: EnvMode::Deny, keys: Vec::new(), filter_secrets: true, variables: BTreeMap::new() }
    }
}
