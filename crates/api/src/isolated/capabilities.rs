//! What a daemon can do on its host. The generated SDK models take a missing field, but not a null one.

use std::path::PathBuf;

use execd_conf::Profile;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Strategy;
use crate::never_null;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Capabilities {
    pub allowed_extra_writable_prefixes: Vec<PathBuf>,
    pub allowed_workspaces: Vec<PathBuf>,
    /// Whether any isolated session can be made.
    pub available: bool,
    pub changes_supported: bool,
    pub checkpoint_supported: bool,
    pub commit_strategies: Vec<Strategy>,
    pub commit_supported: bool,
    /// Whether a session with the container profile has more users than one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_users: Option<Protection>,
    pub diff_supported: bool,
    pub fork_supported: bool,
    pub hardening: Hardening,
    /// Whether `setpriv` takes other users' ids.
    pub identity_switch_available: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolator: Option<String>,
    pub limits: LimitSupport,
    pub max_checkpoints: usize,
    /// The cause of whatever does not work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Whether a session can have a `network`, which one on an image has by default.
    #[serde(default)]
    pub network_supported: bool,
    /// Whether `POST /v1/isolated/run` works.
    pub one_shot_supported: bool,
    pub overlay_available: bool,
    pub patch_supported: bool,
    pub persist: PersistSupport,
    pub profiles: Vec<Profile>,
    pub reset_supported: bool,
    /// Empty if no filter file is loaded.
    pub seccomp_profile_sha256: String,
    /// Whether sessions are kept from calling the daemon.
    pub session_guard: Protection,
    pub setpriv_available: bool,
    /// Whether a private network works in that mode.
    pub setpriv_net_available: bool,
    pub share_net_overridable: bool,
    pub userns_available: bool,
    /// Whether a private network works in that mode.
    pub userns_net_available: bool,
    /// The isolator's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    pub watch_supported: bool,
}

/// Whether layers can be stored.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct PersistSupport {
    pub available: bool,
    pub max_size_bytes_default: u64,
    pub max_size_bytes_limit: u64,
    /// Why they cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub retain_seconds_default: u64,
}

/// Which limits can be enforced.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct LimitSupport {
    pub cpus: bool,
    pub memory_bytes: bool,
    pub pids: bool,
}

/// The confinement of processes on the host.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Hardening {
    pub cap_drop: Protection,
    pub ebpf: Protection,
    pub init_mode: InitMode,
    pub landlock: Protection,
    pub seccomp: Protection,
    pub signal_shield: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum InitMode {
    None,
    Pid1,
    Subreaper,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Protection {
    /// Why it is not active.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub state: ProtectionStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProtectionStatus {
    Active,
    Degraded,
    Unsupported,
    Disabled,
}
