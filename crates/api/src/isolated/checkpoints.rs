//! Checkpoints, rollback and fork.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Labels, LimitsRequest, MAX_LABELS, Session};
use crate::network::NetworkPolicy;
use crate::{MAX_UNIX_ID, Time};

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Checkpoint {
    pub checkpoint_id: Uuid,
    pub created_at: Time,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct CheckpointList {
    pub checkpoints: Vec<Checkpoint>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `checkpoint_id`")]
pub struct RollbackRequest {
    pub checkpoint_id: String,
}

/// The fields after `count` override the parent's, and mean what they do on create. An unknown field is
/// refused, because a misspelt `checkpoint_id` would fork the wrong state.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct ForkRequest {
    /// By default the present state.
    pub checkpoint_id: Option<String>,
    #[schemars(range(min = 1), extend("default" = 1))]
    pub count: Option<usize>,
    // An override that is not given is not sent, so that a daemon without it still accepts the request.
    /// Added to the parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = MAX_LABELS))]
    pub labels: Option<Labels>,
    /// Without `gid`, it brings its account's group.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_UNIX_ID))]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_UNIX_ID))]
    pub gid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["strict", "balanced", "container", "", null]))]
    pub profile: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_net: Option<bool>,
    /// With neither this nor `share_net`, a fork has its parent's present policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkPolicy>,
    /// A limit that is left out stays the parent's, and 0 removes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<LimitsRequest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout_seconds: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Forks {
    pub sessions: Vec<Session>,
}
