//! `/pty`: terminals, and the messages of their WebSockets.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{ErrorCode, Variables, never_null};

// The first byte of a binary frame.
pub const STDIN: u8 = 0;
pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
/// An offset of 8 bytes follows, big-endian, and then recorded output.
pub const RECORDED: u8 = 3;

#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct TerminalRequest {
    /// Made if it is missing. `~` and variables expand
    pub cwd: Option<String>,
    /// Runs in place of an interactive shell
    pub command: Option<String>,
    /// Full-screen programs need `TERM` here
    pub envs: Option<Variables>,
    pub isolated_session_id: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "Terminal", transform = never_null)]
pub struct TerminalStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolated_session_id: Option<Uuid>,
    /// The bytes written so far
    pub output_offset: u64,
    pub running: bool,
    /// The terminal's id
    pub session_id: Uuid,
}

/// A text frame from the client. Each field is optional, because a missing or unknown `type` gets an
/// error frame, whereas a frame that cannot be parsed is ignored.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct ClientMessage {
    /// `stdin`, `resize`, `signal` or `ping`.
    pub r#type: Option<String>,
    pub data: Option<String>,
    pub cols: Option<i64>,
    pub rows: Option<i64>,
    pub signal: Option<String>,
}

/// A text frame from the daemon. It is no tagged enum, because `type` comes last.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct ServerMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<ErrorCode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// `pty` or `pipe`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    /// `holder` or `viewer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<Uuid>,
    pub r#type: ServerMessageType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerMessageType {
    Connected,
    Pong,
    Error,
    Exit,
    /// What a client reads if a newer daemon sends a type that is not listed here.
    #[default]
    #[serde(other)]
    Unknown,
}
