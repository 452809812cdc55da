//! Why a request to an actor failed. The binary maps each variant to an HTTP status.

use std::io;

use execd_bwrap::PathError;
use execd_bwrap::layer::LayerError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Path(#[from] PathError),
    #[error("{0}")]
    NotFound(String),
    #[error("the session has no checkpoint {0}")]
    NoCheckpoint(String),
    /// The session exists, but its sandbox does not.
    #[error("the session has ended: {0}")]
    Ended(String),
    #[error("{0}")]
    Busy(String),
    /// A configured count was reached.
    #[error("{0}")]
    TooMany(String),
    #[error("isolation is unavailable: {0}")]
    Unavailable(String),
    #[error("{0}")]
    NotSupported(String),
    #[error(transparent)]
    Layer(#[from] LayerError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn no_session(id: impl std::fmt::Display) -> Self {
        Self::NotFound(format!("there is no session {id}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Io(error.into())
    }
}
