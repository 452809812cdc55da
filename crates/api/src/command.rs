//! `/command` and `/session`: commands and shells on the host.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use crate::{Encoding, MAX_UNIX_ID, StopReason, Time, Variables, never_null};

/// The header of a log's reply that gives the next cursor.
pub const CURSOR_HEADER: &str = "EXECD-COMMANDS-TAIL-CURSOR";

/// Exactly one of `command` and `argv` is required
#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `command` or `argv`")]
#[schemars(example = json!({ "command": "echo hi" }))]
pub struct CommandRequest {
    /// Shell code
    pub command: Option<String>,
    /// A program and its literal arguments
    pub argv: Option<Vec<String>>,
    /// Must exist. `~` and variables expand
    pub cwd: Option<String>,
    pub envs: Option<Variables>,
    #[schemars(range(max = MAX_UNIX_ID))]
    pub uid: Option<u32>,
    /// Needs `uid`
    #[schemars(range(max = MAX_UNIX_ID))]
    pub gid: Option<u32>,
    /// Milliseconds; 0 is none
    pub timeout: Option<u64>,
    pub background: Option<bool>,
    pub encoding: Option<Encoding>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct CommandStatus<'a> {
    pub id: String,
    /// The first 64 KiB of the command
    pub content: Cow<'a, str>,
    pub background: bool,
    pub running: bool,
    pub started_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// -1 after a signal, and 255 if it could not start
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<StopReason>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct CommandList<'a> {
    pub commands: Vec<CommandStatus<'a>>,
}

/// A new shell session or terminal
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Created {
    pub session_id: Uuid,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct ShellRequest {
    /// Made if it is missing
    pub cwd: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `command`")]
pub struct ShellRunRequest {
    #[schemars(length(min = 1))]
    pub command: String,
    /// Lasts beyond this run
    pub cwd: Option<String>,
    /// For this run only
    pub envs: Option<Variables>,
    /// Milliseconds; 0 is 24 hours
    pub timeout: Option<u64>,
    pub encoding: Option<Encoding>,
}
