//! Why a pull or a push failed.

use std::fmt::Display;
use std::time::Duration;

use crate::ImageError;

/// It can be cloned, since all who share a pull get its error. It never holds a credential or a URL's query.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct RegistryError {
    pub kind: ErrorKind,
    message: String,
    /// Set if another attempt may succeed, to the least time that must pass first.
    pub(super) retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The daemon's settings forbid it.
    Forbidden,
    /// The registry wants other credentials.
    Denied,
    NotFound,
    /// The image is damaged, or cannot run here.
    Invalid,
    TooLarge,
    /// The registry's rate limit, or one of the daemon's budgets.
    Busy,
    /// The registry cannot be reached, or answers as none should.
    Registry,
    /// The failure is on this host, so no other registry would help.
    Local,
}

impl RegistryError {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), retry_after: None }
    }

    pub(super) fn transient(self, retry_after: Duration) -> Self {
        Self { retry_after: Some(retry_after), ..self }
    }

    pub(super) fn context(self, step: impl Display) -> Self {
        Self { message: format!("{step}: {}", self.message), ..self }
    }

    pub(super) fn note(self, note: impl Display) -> Self {
        Self { message: format!("{}; {note}", self.message), ..self }
    }

    /// A failure of the connection to `host`. One that could not even be made is seldom worth another attempt.
    pub(super) fn connection(host: &str, error: reqwest::Error) -> Self {
        let is_transient = !error.is_connect() && !error.is_builder();
        // The URL of a redirect is often signed.
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        let mut failure = Self::new(ErrorKind::Registry, format!("the connection to {host} failed: {cause}"));
        if cause.contains("UnknownIssuer") {
            failure = failure.note("name its certificate authority in registry_ca_file");
        } else if cause.contains("InvalidContentType") {
            failure = failure.note("if it speaks plain HTTP, list it in insecure_registries");
        }
        Self { retry_after: is_transient.then_some(Duration::ZERO), ..failure }
    }

    pub(super) fn stalled(host: &str) -> Self {
        Self::new(ErrorKind::Registry, format!("{host} made no progress for stall_timeout"))
    }
}

impl From<ImageError> for RegistryError {
    fn from(error: ImageError) -> Self {
        let kind = match error {
            ImageError::Invalid(_) => ErrorKind::Invalid,
            ImageError::TooLarge(_) => ErrorKind::TooLarge,
            ImageError::NotFound(_) => ErrorKind::NotFound,
            ImageError::Source(_) => ErrorKind::Registry,
            _ => ErrorKind::Local,
        };
        Self::new(kind, error)
    }
}

impl From<tokio::task::JoinError> for RegistryError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(ErrorKind::Local, error)
    }
}
