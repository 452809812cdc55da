//! Running code in a session.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::CreateRequest;
use crate::{Encoding, RunReport, Variables, never_null};

// The SDKs also send `hooks`, which is ignored: it names the client's own callbacks.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `code`")]
#[schemars(extend("examples" = [{"code": "git status --short"}]))]
pub struct RunRequest {
    /// Shell code.
    #[schemars(length(min = 1))]
    pub code: String,
    /// For this run only.
    pub envs: Option<Variables>,
    /// For this run only. A relative one starts at the workspace.
    pub cwd: Option<PathBuf>,
    pub stdin: Option<String>,
    /// 0 is none. Ignored in the background.
    pub timeout_seconds: Option<u64>,
    pub background: Option<bool>,
    /// Otherwise it is merged into `stdout`.
    pub separate_stderr: Option<bool>,
    pub encoding: Option<Encoding>,
}

impl RunRequest {
    pub fn is_background(&self) -> bool {
        self.background == Some(true)
    }
}

/// A run with a session of its own. `background` must not be true.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `code` and `session`")]
#[schemars(extend("examples" = [{"code": "make test", "session": {"workspace": {"path": "/workspace/repo"}}}]))]
pub struct RunOnceRequest {
    pub session: CreateRequest,
    #[serde(flatten)]
    pub run: RunRequest,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct RunStatus {
    #[serde(flatten)]
    pub report: RunReport,
    /// Why the code did not exit by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub running: bool,
    pub session_id: Uuid,
}
