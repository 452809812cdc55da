//! Why a request to an actor failed. The binary maps each variant to an HTTP status.

use std::io;

use execd_budget::Exceeded;
use execd_bwrap::PathError;
use execd_images::ImageError;
use execd_images::registry::RegistryError;
use execd_interpreters::Fault;
use execd_layers::LayerError;
use execd_network::UpdateError;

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
    #[error("there is no snapshot {0:?}")]
    NoSnapshot(String),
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
    Image(#[from] ImageError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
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

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::TooMany(_) => Self::TooMany(fault.to_string()),
            _ => Self::Io(io::Error::other(fault)),
        }
    }
}

impl From<UpdateError> for Error {
    fn from(error: UpdateError) -> Self {
        match error {
            UpdateError::Invalid(_) => Self::Invalid(error.to_string()),
            UpdateError::PortInUse(_) => Self::Busy(error.to_string()),
            UpdateError::Io(error) => Self::Io(error),
        }
    }
}

impl From<Exceeded> for Error {
    fn from(error: Exceeded) -> Self {
        Self::TooMany(error.to_string())
    }
}

impl From<execd_shell::Error> for Error {
    fn from(error: execd_shell::Error) -> Self {
        match error {
            execd_shell::Error::Invalid(cause) => Self::Invalid(cause),
            execd_shell::Error::Io(error) => Self::Io(error),
        }
    }
}
