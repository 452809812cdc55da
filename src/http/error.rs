//! The one place where failures become HTTP replies. A code decides its status, except in the
//! constructors here that keep one of OpenSandbox's irregular pairs.

use execd_actors::Error;
use execd_actors::terminal::Refusal;
use execd_api::{ErrorBody, ErrorCode};
use execd_images::ImageError;
use execd_images::registry::ErrorKind;
use execd_layers::LayerError;
use hyper::StatusCode;
use warp::Reply;
use warp::reply::Response;

use super::fds;
use super::reply::json_reply;
use crate::runtime_init::revocation::Revoked;

/// Longer messages come only from echoing a huge input.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    body: ErrorBody,
}

impl ApiError {
    pub fn of(code: ErrorCode, message: impl Into<String>) -> Self {
        let status = StatusCode::from_u16(code.status()).expect("it has three digits");
        Self::with_status(status, code, message.into())
    }

    fn with_status(status: StatusCode, code: ErrorCode, mut message: String) -> Self {
        if (status.is_server_error() || code == ErrorCode::RuntimeError)
            && let Some(refusal) = fds::refusal_for(&message)
        {
            return Self::of(ErrorCode::LimitExceeded, refusal);
        }
        if message.len() > MAX_MESSAGE_BYTES {
            // The cause tends to come last, after the input.
            let cut = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2)
                ..message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
            message.replace_range(cut, "…");
        }
        Self { status, body: ErrorBody { code, message, conflicts: Vec::new() } }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::of(ErrorCode::InvalidRequestBody, message)
    }

    pub fn runtime(message: impl Into<String>) -> Self {
        Self::of(ErrorCode::RuntimeError, message)
    }

    pub fn not_supported(message: impl Into<String>) -> Self {
        Error::NotSupported(message.into()).into()
    }

    /// A limit on size, which unlike a limit on load will not go away on a retry.
    pub fn too_large(message: impl Into<String>) -> Self {
        Self::with_status(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::LimitExceeded, message.into())
    }

    /// A path in the request is missing or not allowed.
    pub fn bad_path(message: impl Into<String>) -> Self {
        Self::with_status(StatusCode::BAD_REQUEST, ErrorCode::RuntimeError, message.into())
    }

    /// The request's body stopped arriving.
    pub fn stalled(message: impl Into<String>) -> Self {
        Self::with_status(StatusCode::REQUEST_TIMEOUT, ErrorCode::InvalidRequestBody, message.into())
    }

    /// A feature of OpenSandbox's that no daemon has. The SDKs would retry a 503.
    pub fn not_implemented(feature: &str) -> Self {
        Self::with_status(
            StatusCode::NOT_IMPLEMENTED,
            ErrorCode::NotSupported,
            format!("execd does not support {feature}"),
        )
    }

    pub fn no_sandbox(id: &str) -> Self {
        Self::of(ErrorCode::SandboxNotFound, format!("there is no sandbox {id}"))
    }

    pub fn unknown_command(message: impl Into<String>) -> Self {
        Self::with_status(StatusCode::NOT_FOUND, ErrorCode::InvalidRequestBody, message.into())
    }

    /// The code as a reply spells it.
    pub fn code_name(&self) -> String {
        serde_json::json!(self.body.code).as_str().unwrap_or_default().into()
    }

    pub fn message(&self) -> &str {
        &self.body.message
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let code = match error {
            Error::Invalid(_) | Error::Layer(LayerError::Invalid(_)) => ErrorCode::InvalidRequestBody,
            Error::Path(_) => return Self::bad_path(message),
            Error::NotFound(_) => ErrorCode::SessionNotFound,
            Error::NoCheckpoint(_) => ErrorCode::CheckpointNotFound,
            Error::NoSnapshot(_) => ErrorCode::SnapshotNotFound,
            Error::Ended(_) => ErrorCode::SessionEnded,
            Error::Busy(_) => ErrorCode::SessionBusy,
            Error::TooMany(_) => ErrorCode::LimitExceeded,
            Error::Unavailable(_) => ErrorCode::ServiceUnavailable,
            Error::NotSupported(_) => ErrorCode::NotSupported,
            Error::Layer(LayerError::Refused(_)) => ErrorCode::LayerRefused,
            Error::Layer(LayerError::Conflict { paths, .. }) => {
                let mut conflict = Self::of(ErrorCode::CommitConflict, message);
                conflict.body.conflicts = paths.iter().map(|path| path.to_string_lossy().into()).collect();
                return conflict;
            }
            Error::Layer(
                LayerError::TooLarge { .. } | LayerError::TooMany { .. } | LayerError::OverQuota,
            ) => return Self::too_large(message),
            Error::Image(ImageError::Invalid(_) | ImageError::Source(_)) => ErrorCode::InvalidImage,
            Error::Image(ImageError::NotFound(_)) => ErrorCode::ImageNotFound,
            Error::Image(ImageError::TooLarge(_)) => return Self::too_large(message),
            Error::Image(ImageError::Io(_)) => ErrorCode::RuntimeError,
            Error::Registry(error) => match error.kind {
                ErrorKind::Forbidden => ErrorCode::Forbidden,
                ErrorKind::Denied => ErrorCode::RegistryDenied,
                ErrorKind::NotFound => ErrorCode::ImageNotFound,
                ErrorKind::Invalid => ErrorCode::InvalidImage,
                ErrorKind::TooLarge => return Self::too_large(message),
                ErrorKind::Busy => ErrorCode::LimitExceeded,
                ErrorKind::Registry => ErrorCode::RegistryError,
                ErrorKind::Local => ErrorCode::RuntimeError,
            },
            Error::Layer(LayerError::Io(_)) | Error::Io(_) => ErrorCode::RuntimeError,
        };
        Self::of(code, message)
    }
}

impl From<execd_files::Error> for ApiError {
    fn from(error: execd_files::Error) -> Self {
        use execd_files::Error;
        let code = match &error {
            Error::Invalid(_) | Error::Outside(_) => ErrorCode::InvalidRequestBody,
            Error::NotFound(_) => ErrorCode::FileNotFound,
            Error::ReadOnly(_) => ErrorCode::Forbidden,
            Error::OverQuota(_) => return Self::too_large(error.to_string()),
            Error::Identity { .. } => ErrorCode::FilesystemIdentityUnavailable,
            Error::Ended => ErrorCode::SessionEnded,
            Error::WorkspaceLost(_) => ErrorCode::LayerRefused,
            Error::TooMany(_) => ErrorCode::LimitExceeded,
            Error::Io(_) => ErrorCode::RuntimeError,
        };
        Self::of(code, error.to_string())
    }
}

impl From<Revoked> for ApiError {
    fn from(error: Revoked) -> Self {
        Self::of(ErrorCode::Forbidden, error.to_string())
    }
}

impl From<execd_budget::Exceeded> for ApiError {
    fn from(error: execd_budget::Exceeded) -> Self {
        Error::from(error).into()
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        Self::of(terminal_error_code(&refusal), refusal.to_string())
    }
}

/// After a WebSocket's handshake, the code goes in an error frame instead of a reply.
pub fn terminal_error_code(refusal: &Refusal) -> ErrorCode {
    match refusal {
        Refusal::Deleted => ErrorCode::ContextNotFound,
        Refusal::Held => ErrorCode::AlreadyConnected,
        Refusal::NotRunning => ErrorCode::ViewerRequiresRunningSession,
        Refusal::Crowded(_) => ErrorCode::LimitExceeded,
        Refusal::StartFailed(_) => ErrorCode::StartFailed,
    }
}

impl Reply for ApiError {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::warn!(cause = ?self.message(), "a request failed");
        }
        json_reply(self.status, &self.body)
    }
}
