//! The one place where failures become HTTP replies.

use execd_actors::Error;
use execd_layers::LayerError;
use hyper::StatusCode;
use serde::Serialize;
use warp::Reply;
use warp::reply::Response;

use super::descriptors;
use super::reply::json_reply;

/// Longer messages come only from echoing a huge input.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug, Serialize)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    code: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    conflicts: Vec<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if (status.is_server_error() || code == "RUNTIME_ERROR")
            && let Some(refusal) = descriptors::refusal_for(&message)
        {
            return Self::new(StatusCode::TOO_MANY_REQUESTS, "LIMIT_EXCEEDED", refusal);
        }
        if message.len() > MAX_MESSAGE_BYTES {
            // The cause tends to come last, after the input.
            let cut = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2)
                ..message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
            message.replace_range(cut, "…");
        }
        Self { status, code, message, conflicts: Vec::new() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "INVALID_REQUEST_BODY", message)
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    pub fn not_supported(message: impl Into<String>) -> Self {
        Error::NotSupported(message.into()).into()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::Invalid(_) => (StatusCode::BAD_REQUEST, "INVALID_REQUEST_BODY"),
            Error::Path(_) => (StatusCode::BAD_REQUEST, "RUNTIME_ERROR"),
            Error::NotFound(_) => (StatusCode::NOT_FOUND, "SESSION_NOT_FOUND"),
            Error::NoCheckpoint(_) => (StatusCode::NOT_FOUND, "CHECKPOINT_NOT_FOUND"),
            Error::Ended(_) => (StatusCode::CONFLICT, "SESSION_ENDED"),
            Error::Busy(_) => (StatusCode::CONFLICT, "SESSION_BUSY"),
            Error::TooMany(_) => (StatusCode::TOO_MANY_REQUESTS, "LIMIT_EXCEEDED"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE"),
            Error::NotSupported(_) => (StatusCode::SERVICE_UNAVAILABLE, "NOT_SUPPORTED"),
            Error::Layer(LayerError::Refused(_)) => (StatusCode::CONFLICT, "LAYER_REFUSED"),
            Error::Layer(LayerError::Conflict { paths, .. }) => {
                let conflicts = paths.iter().map(|path| path.to_string_lossy().into()).collect();
                return Self {
                    conflicts,
                    ..Self::new(StatusCode::CONFLICT, "COMMIT_CONFLICT", error.to_string())
                };
            }
            Error::Layer(
                LayerError::TooLarge { .. } | LayerError::TooMany { .. } | LayerError::OverQuota,
            ) => (StatusCode::PAYLOAD_TOO_LARGE, "LIMIT_EXCEEDED"),
            Error::Layer(LayerError::Io(_)) | Error::Io(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR")
            }
        };
        Self::new(status, code, error.to_string())
    }
}

impl From<execd_files::Error> for ApiError {
    fn from(error: execd_files::Error) -> Self {
        use execd_files::Error;
        let (status, code) = match &error {
            Error::Invalid(_) | Error::Outside(_) => (StatusCode::BAD_REQUEST, "INVALID_REQUEST_BODY"),
            Error::NotFound(_) => (StatusCode::NOT_FOUND, "FILE_NOT_FOUND"),
            Error::ReadOnly(_) => (StatusCode::FORBIDDEN, "FORBIDDEN"),
            Error::OverQuota(_) => (StatusCode::PAYLOAD_TOO_LARGE, "LIMIT_EXCEEDED"),
            Error::Identity { .. } => (StatusCode::SERVICE_UNAVAILABLE, "FILESYSTEM_IDENTITY_UNAVAILABLE"),
            Error::Ended => (StatusCode::CONFLICT, "SESSION_ENDED"),
            Error::WorkspaceLost(_) => (StatusCode::CONFLICT, "LAYER_REFUSED"),
            Error::TooMany(_) => (StatusCode::TOO_MANY_REQUESTS, "LIMIT_EXCEEDED"),
            Error::Io(_) => (StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR"),
        };
        Self::new(status, code, error.to_string())
    }
}

impl Reply for ApiError {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::warn!(cause = ?self.message, "a request failed");
        }
        json_reply(self.status, &self)
    }
}

impl From<execd_budget::Exceeded> for ApiError {
    fn from(error: execd_budget::Exceeded) -> Self {
        Error::from(error).into()
    }
}
