//! The body of an error reply, and its codes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody {
    pub code: ErrorCode,
    pub message: String,
    /// The paths, for `COMMIT_CONFLICT`
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<String>,
}

// The body of a 401, which has a code and a message only on the lifecycle API.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = crate::never_null)]
pub struct Unauthorized {
    pub error: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ErrorCode {
    InvalidRequestBody,
    MissingQuery,
    InvalidFile,
    InvalidFileMetadata,
    InvalidFileContent,
    Forbidden,
    NotFound,
    SandboxNotFound,
    SessionNotFound,
    CheckpointNotFound,
    ContextNotFound,
    FileNotFound,
    ImageNotFound,
    SnapshotNotFound,
    InvalidImage,
    RegistryDenied,
    RegistryError,
    MethodNotAllowed,
    SessionEnded,
    SessionBusy,
    LayerRefused,
    CommitConflict,
    AlreadyConnected,
    ViewerRequiresRunningSession,
    OutputExpired,
    InvalidRange,
    LimitExceeded,
    RuntimeError,
    StartFailed,
    ServiceUnavailable,
    NotSupported,
    FilesystemIdentityUnavailable,
    // These three come only in a terminal's error frames.
    InvalidFrame,
    ReadOnly,
    StdinWriteFailed,
    // What a client reads if a newer daemon sends a code that is not listed here.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl ErrorCode {
    /// The HTTP status that goes with this code. The daemon's `ApiError` has the few exceptions.
    pub fn status(self) -> u16 {
        use ErrorCode::*;
        match self {
            InvalidRequestBody | MissingQuery | InvalidFrame => 400,
            InvalidFile | InvalidFileMetadata | InvalidFileContent | InvalidImage => 400,
            Forbidden | ReadOnly | RegistryDenied => 403,
            NotFound | SandboxNotFound | SessionNotFound => 404,
            CheckpointNotFound | ContextNotFound | FileNotFound => 404,
            ImageNotFound | SnapshotNotFound => 404,
            MethodNotAllowed => 405,
            SessionEnded | SessionBusy | LayerRefused | CommitConflict => 409,
            AlreadyConnected | ViewerRequiresRunningSession => 409,
            OutputExpired => 410,
            InvalidRange => 416,
            LimitExceeded => 429,
            RuntimeError | StartFailed | StdinWriteFailed | Unknown => 500,
            RegistryError => 502,
            ServiceUnavailable | NotSupported | FilesystemIdentityUnavailable => 503,
        }
    }
}
