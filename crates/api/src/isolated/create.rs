//! The request that creates a session.

use std::path::PathBuf;

use execd_conf::{EnvMode, UidMode, WorkspaceMode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Labels, MAX_LABELS};
use crate::MAX_UNIX_ID;
use crate::images::ImageRequest;
use crate::network::NetworkPolicy;

/// Counts `workspace` and `overlays` together.
pub const MAX_OVERLAYS: usize = 16;
/// Counts `binds` and `extra_writable` together.
pub const MAX_BINDS: usize = 64;
pub const MAX_HIDDEN: usize = 256;
pub const MAX_ENV_KEYS: usize = 4096;

/// `image`, `snapshot_id`, `workspace` or `overlays` is required, at the top or under `isolation`. The nested form defaults to no
/// stored layer, an idle timeout of 1800 s and a run timeout of 300 s; the flat form to a stored layer and
/// no timeouts.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
#[schemars(extend("examples" = [{"workspace": {"path": "/workspace/repo"}, "share_net": false}]))]
pub struct CreateRequest {
    /// Holds the other fields in the nested form.
    pub isolation: Option<Box<CreateRequest>>,
    /// `strict` has a private /tmp; `balanced` shares the host's; `container` is like a default Docker container.
    #[schemars(extend("enum" = ["strict", "balanced", "container", "", null]))]
    pub profile: Option<String>,
    /// The session's root, in place of the host's. It is pulled if it is missing.
    pub image: Option<ImageRequest>,
    /// The id or name of a snapshot, with whose files and shell state it starts. Not with `image`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    pub workspace: Option<MountRequest>,
    /// More workspaces.
    #[schemars(length(max = MAX_OVERLAYS))]
    pub overlays: Option<Vec<MountRequest>>,
    /// Paths to bind writable in place.
    #[schemars(length(max = MAX_BINDS))]
    pub extra_writable: Option<Vec<PathBuf>>,
    #[schemars(length(max = MAX_BINDS))]
    pub binds: Option<Vec<BindSpec>>,
    /// `false` leaves only a private loopback.
    pub share_net: Option<bool>,
    /// Gives the session a private network, with a way out as far as this policy allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkPolicy>,
    pub env_passthrough: Option<EnvRequest>,
    #[schemars(range(max = MAX_UNIX_ID))]
    pub uid: Option<u32>,
    #[schemars(range(max = MAX_UNIX_ID))]
    pub gid: Option<u32>,
    pub uid_mode: Option<UidMode>,
    /// 0 is never.
    pub idle_timeout_seconds: Option<u64>,
    pub limits: Option<LimitsRequest>,
    /// Paths to mask.
    #[schemars(length(max = MAX_HIDDEN))]
    pub hide: Option<Vec<PathBuf>>,
    /// Text by which the list of sessions can be filtered. A key holds no `=`.
    #[schemars(extend("maxProperties" = MAX_LABELS))]
    pub labels: Option<Labels>,
}

/// An unknown field is refused, because a misspelt limit would go unenforced.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object of `memory_bytes`, `cpus` and `pids`")]
pub struct LimitsRequest {
    pub memory_bytes: Option<u64>,
    #[schemars(range(min = 0))]
    pub cpus: Option<f64>,
    /// Processes and threads.
    pub pids: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with a `path`")]
pub struct MountRequest {
    /// A missing directory is created.
    #[schemars(pattern("^/"))]
    pub path: String,
    pub mode: Option<WorkspaceMode>,
    pub persist: Option<Persist>,
    /// Whether the files of the directory's owner show as the session's own. Not in mode `rw`.
    pub map_owner: Option<bool>,
}

/// Whether an overlay's layer is stored, which diff and commit need. An object also retains it after the
/// session ends.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a boolean, or an object of `enabled`, `retain_seconds` and `max_size_bytes`"
)]
pub enum Persist {
    Switch(bool),
    Retained { enabled: Option<bool>, retain_seconds: Option<u64>, max_size_bytes: Option<u64> },
}

/// A host path that is mounted in the session.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct BindSpec {
    /// Must lie in `allowed_writable`.
    pub source: PathBuf,
    /// By default the same as `source`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dest: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readonly: Option<bool>,
}

/// Which of the daemon's variables the session gets.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object of `mode` and `keys`")]
pub struct EnvRequest {
    pub mode: Option<EnvMode>,
    #[schemars(length(max = MAX_ENV_KEYS))]
    pub keys: Option<Vec<String>>,
}
