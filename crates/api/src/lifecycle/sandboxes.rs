//! `/v1/sandboxes`. A request refuses unknown fields, because each could be something to enforce.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::images::ImageRequest;
use crate::network::NetworkPolicy;
use crate::{Time, Variables, never_null};

/// The port by which the SDKs ask for the top-level API, wherever the daemon really listens.
pub const API_PORT: u16 = 44772;
/// The port by which they ask for a sandbox's egress policy.
pub const POLICY_PORT: u16 = 18080;

pub type Metadata = BTreeMap<String, String>;
/// `null` removes a key.
pub type MetadataPatch = BTreeMap<String, Option<String>>;

/// Exactly one of `image` and `snapshotId` is required.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object")]
#[schemars(extend("examples" = [{"image": {"uri": "python:3.12"}, "timeout": 600}]))]
pub struct SandboxRequest {
    pub image: Option<ImageRequest>,
    pub snapshot_id: Option<String>,
    /// The main process. The sandbox ends when it exits. `tail -f /dev/null`, the default, starts none.
    pub entrypoint: Option<Vec<String>>,
    /// Seconds until the sandbox is deleted. By default it never is.
    #[schemars(range(min = 1))]
    pub timeout: Option<u64>,
    /// `cpu`, `memory`, `pids` and `disk`, as Kubernetes quantities.
    pub resource_limits: Option<BTreeMap<String, String>>,
    /// Accepted, but nothing is reserved.
    pub resource_requests: Option<BTreeMap<String, String>>,
    pub env: Option<Variables>,
    pub metadata: Option<Metadata>,
    /// Stored and shown, but not interpreted.
    pub extensions: Option<Metadata>,
    pub network_policy: Option<NetworkPolicy>,
    pub volumes: Option<Vec<Volume>>,
    pub platform: Option<Platform>,
    /// Endpoints always have a token.
    pub secure_access: Option<bool>,
    pub lifecycle: Option<Hooks>,
    /// Refused.
    pub template_id: Option<String>,
    /// Refused if it is enabled.
    pub credential_proxy: Option<CredentialProxy>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CredentialProxy {
    pub enabled: Option<bool>,
}

/// It must be the daemon's own.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Platform {
    pub os: String,
    pub arch: String,
}

/// Exactly one of `host` and `pvc` is required.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Volume {
    pub name: String,
    pub mount_path: PathBuf,
    pub read_only: Option<bool>,
    pub sub_path: Option<PathBuf>,
    pub host: Option<HostVolume>,
    pub pvc: Option<NamedVolume>,
    /// Refused.
    pub ossfs: Option<Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostVolume {
    /// Must lie in `allowed_writable`.
    pub path: PathBuf,
}

/// A directory that the daemon keeps under a name.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NamedVolume {
    pub claim_name: String,
    #[schemars(extend("default" = true))]
    pub create_if_not_exists: Option<bool>,
    /// Applies only if this request creates the volume.
    pub delete_on_sandbox_termination: Option<bool>,
    /// Any number of sandboxes may mount a volume, so every mode is met.
    pub access_modes: Option<Vec<String>>,
    /// Refused.
    pub storage_class: Option<String>,
    /// Refused.
    pub storage: Option<String>,
}

/// Commands that run in the sandbox at set moments.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hooks {
    /// Must succeed before the entrypoint starts.
    pub pre_start: Option<StartHook>,
    pub periodic: Option<Vec<PeriodicHook>>,
    /// Refused.
    pub idle_policy: Option<Value>,
    /// Refused.
    pub renewal_policy: Option<Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StartHook {
    pub command: Vec<String>,
    /// 0 or none means 60.
    pub timeout_seconds: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PeriodicHook {
    pub name: String,
    /// Cron's five fields, a shorthand such as `@hourly`, or `@every 30s`.
    pub schedule: String,
    pub command: Vec<String>,
    /// 0 or none means 60.
    pub timeout_seconds: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = never_null)]
pub struct Sandbox {
    /// Also its session's id.
    pub id: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<SandboxImage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    pub status: SandboxStatus,
    pub metadata: Metadata,
    pub extensions: Metadata,
    pub entrypoint: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    pub created_at: Time,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SandboxImage {
    pub uri: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = never_null)]
pub struct SandboxStatus {
    pub state: SandboxState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub last_transition_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum SandboxState {
    Pending,
    Running,
    Paused,
    Terminated,
    Failed,
}

impl SandboxState {
    /// OpenSandbox's other states. Each change is complete before its reply, so no sandbox is ever in one.
    pub const TRANSIENT: [&str; 3] = ["Pausing", "Resuming", "Stopping"];
    pub const ALL: [Self; 5] = [Self::Pending, Self::Running, Self::Paused, Self::Terminated, Self::Failed];
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object with `expiresAt`")]
pub struct Expiration {
    pub expires_at: Time,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct PolicyStatus {
    pub policy: NetworkPolicy,
}
