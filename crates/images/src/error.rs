//! Why an image cannot be stored, found or written out.

use std::io;

use execd_layers::LayerError;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// The image is malformed, or does not suit this machine.
    #[error("{0}")]
    Invalid(String),
    /// It passes a limit on bytes, entries or layers.
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    NotFound(String),
    /// The caller's reader failed.
    #[error(transparent)]
    Source(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl ImageError {
    /// Says which part of an image the error is about.
    pub(crate) fn within(self, part: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(cause) => Self::Invalid(format!("{part}: {cause}")),
            Self::Io(error) => Self::Io(
                execd_sys::IoContext::context(Err::<(), _>(error), format_args!("store {part}")).unwrap_err(),
            ),
            other => other,
        }
    }
}

impl From<rustix::io::Errno> for ImageError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl From<LayerError> for ImageError {
    fn from(error: LayerError) -> Self {
        match error {
            LayerError::Io(error) => Self::Io(error),
            refusal => Self::Invalid(refusal.to_string()),
        }
    }
}

/// Returns `ImageError::Invalid` with a formatted cause.
macro_rules! invalid {
    ($($cause:tt)*) => {
        return Err($crate::ImageError::Invalid(format!($($cause)*)))
    };
}
pub(crate) use invalid;
