//! Checkpoints, rollback and fork.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Session;
use crate::Time;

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

/// An unknown field is refused, because a misspelt `checkpoint_id` would fork the wrong state.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object of `checkpoint_id` and `count`")]
pub struct ForkRequest {
    /// By default the present state.
    pub checkpoint_id: Option<String>,
    #[schemars(range(min = 1), extend("default" = 1))]
    pub count: Option<usize>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Forks {
    pub sessions: Vec<Session>,
}
