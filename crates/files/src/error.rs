//! Why a file operation failed. The binary maps each variant to an HTTP status.

use std::io;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use rustix::io::Errno;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no file or directory {0:?}")]
    NotFound(PathBuf),
    #[error("{0:?} leads outside the session's workspaces, binds and private /tmp")]
    Outside(PathBuf),
    #[error("{0:?} is read-only in this session")]
    ReadOnly(PathBuf),
    #[error("the write would take the session's layers past their cap of {0} bytes")]
    OverQuota(u64),
    #[error("cannot act as uid {uid} and gid {gid}: {cause}")]
    Identity { uid: u32, gid: u32, cause: io::Error },
    #[error("the session ended during the request")]
    Ended,
    #[error("{0}")]
    WorkspaceLost(String),
    /// A budget is used up.
    #[error("{0}")]
    TooMany(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn other(message: impl Into<String>) -> Self {
        io::Error::other(message.into()).into()
    }

    pub(crate) fn errno(&self) -> Option<Errno> {
        if let Self::Io(error) = self { Errno::from_io_error(error) } else { None }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// Runs `work`, and words a bare I/O error as "cannot <action> <path>".
pub(crate) fn with_context<T>(action: &str, path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match work() {
        Err(Error::Io(error)) => Ok(Err(error).context(format_args!("{action} {path:?}"))?),
        outcome => outcome,
    }
}
