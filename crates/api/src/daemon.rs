//! The daemon's address, its host's load, and runtime init.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use execd_conf::HooksConfig;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Variables, never_null};

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Endpoint {
    /// A URL without its scheme
    pub endpoint: String,
    /// To send with each request
    pub headers: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct HostMetrics {
    pub cpu_count: usize,
    #[schemars(range(min = 0, max = 100))]
    pub cpu_used_pct: f64,
    pub mem_total_mib: f64,
    pub mem_used_mib: f64,
    /// Unix milliseconds
    pub timestamp: u64,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = never_null)]
pub struct Ready {
    pub initialized: bool,
    /// After a runtime init
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<NonZeroU64>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InitRequest {
    /// Up to 128 bytes. It replaces `OPENSANDBOX_ID`
    pub sandbox_id: String,
    /// Echoed, and never compared
    pub generation: NonZeroU64,
    /// `sha256:HEX`. It becomes the only credential. Without it, the credential stays as it is
    pub access_token_hash: Option<String>,
    /// For later processes. They replace those of the previous call
    pub envs: Option<Variables>,
    /// In place of the container's own hooks
    pub lifecycle: Option<HooksConfig>,
    pub entrypoint_policy: Option<EntrypointPolicy>,
    /// Only swaps the id, the token and the variables. No process ends or starts
    pub preserve_runtime_state: Option<bool>,
    pub telemetry: Option<Telemetry>,
}

/// `keep`, the default, neither ends nor starts the entrypoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EntrypointPolicy {
    Keep,
    Restart,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Telemetry {
    /// Up to 64, for each exported point
    pub attributes: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InitReply {
    pub status: InitStatus,
    pub sandbox_id: String,
    pub generation: NonZeroU64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warning: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum InitStatus {
    Initialized,
}
