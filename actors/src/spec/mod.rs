//! A create request with its defaults filled in. It is stored with the session's layers, so its
//! fields are part of the state directory's format: add only fields that have a default.

pub mod identity;
mod limits;

use std::path::PathBuf;
use std::time::Duration;

use execd_bwrap::Limits;
use execd_conf::{EnvMode, Profile, UidMode, WorkspaceMode};
use serde::{Deserialize, Serialize};

pub use self::limits::limits;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionSpec {
    pub profile: Profile,
    /// The first is the workspace.
    pub mounts: Vec<MountSpec>,
    pub extra_writable: Option<Vec<PathBuf>>,
    pub binds: Option<Vec<BindSpec>>,
    pub share_net: bool,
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
}

impl SessionSpec {
    pub fn persists(&self) -> bool {
        self.mounts.iter().any(|mount| mount.persist)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountSpec {
    pub path: PathBuf,
    pub mode: WorkspaceMode,
    /// Whether it is an overlay whose layer is on disk.
    pub persist: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BindSpec {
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
}

impl Default for EnvSpec {
    fn default() -> Self {
        Self { mode: EnvMode::Deny, keys: Vec::new(), filter_secrets: true }
    }
}
