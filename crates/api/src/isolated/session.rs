//! The replies that describe sessions.

use std::path::PathBuf;

use execd_conf::{EnvMode, Profile, UidMode, WorkspaceMode};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{BindSpec, Labels};
use crate::network::NetworkPolicy;
use crate::{Time, never_null};

/// A `dead` session has lost its sandbox. A `destroyed` one has ended, and is retained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SessionStatus {
    Active,
    Dead,
    Destroyed,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct SessionBrief {
    pub session_id: Uuid,
    pub status: SessionStatus,
    pub created_at: Time,
    pub last_run_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_remaining_seconds: Option<u64>,
    /// Why it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain_remaining_seconds: Option<u64>,
    /// Present if a workspace has been removed, renamed or replaced. It names the path and the cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace_lost: Option<String>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SessionList {
    pub sessions: Vec<SessionBrief>,
}

/// A session's state, and the fields of its request with their defaults filled in.
// The specification and the SDKs expect different fields, so some values appear twice.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Session {
    #[serde(flatten)]
    pub brief: SessionBrief,
    pub isolation: Isolation,
    /// Null if no layer is stored.
    #[schemars(schema_with = "artifacts_or_null")]
    pub artifacts: Option<Artifacts>,
    pub profile: Profile,
    /// The reference of the image that is its root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The snapshot from which it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// Present if there is only one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<Mount>,
    /// All the workspaces.
    pub overlays: Vec<Mount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_writable: Option<Vec<PathBuf>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binds: Option<Vec<BindSpec>>,
    pub share_net: bool,
    /// The present policy of its private network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkPolicy>,
    pub env_passthrough: EnvPassthrough,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
    pub uid_mode: UidMode,
    /// 0 is never.
    pub idle_timeout_seconds: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hide: Vec<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// What a session with limits uses. Create leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Mount {
    pub path: PathBuf,
    pub mode: WorkspaceMode,
    /// Whether an overlay's layer is stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persist: Option<bool>,
    /// Present only if true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub map_owner: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Isolation {
    pub profile: Profile,
    pub workspace: Mount,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Artifacts {
    pub diff_url: String,
    pub commit_url: String,
}

/// `Session::artifacts` is the one field there that is sent as null rather than left out.
fn artifacts_or_null(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({ "oneOf": [generator.subschema_for::<Artifacts>(), { "type": "null" }] })
}

/// Which of the daemon's variables the session got.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct EnvPassthrough {
    pub mode: EnvMode,
    pub keys: Vec<String>,
}

/// Null means no limit.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Limits {
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u32>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Usage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_microseconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u64>,
}
