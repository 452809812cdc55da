//! Names the failed step in an I/O error, and keeps its errno.

use std::error::Error;
use std::fmt::{self, Display};
use std::io;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub trait IoContext<T> {
    /// Prefixes the error with "cannot <step>", keeping its kind and what [`errno`] finds.
    fn context(self, step: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, step: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            with_errno(error.kind(), format!("cannot {step}: {error}"), errno(&error))
        })
    }
}

#[derive(Debug)]
struct Detail {
    message: String,
    os_error: Option<io::Error>,
    mounts_unchanged: bool,
}

impl Display for Detail {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl Error for Detail {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        // The message names the cause already, and a report of the whole chain would repeat it.
        // So this gives only the one that callers look for through other error types.
        self.os_error.as_ref().filter(|error| is_out_of_fds(error)).map(|error| error as _)
    }
}

fn detail(error: &io::Error) -> Option<&Detail> {
    error.get_ref()?.downcast_ref()
}

impl From<Failure> for io::Error {
    fn from(Failure { message, errno }: Failure) -> Self {
        with_errno(io::ErrorKind::Other, message, errno.map(Errno::from_raw_os_error))
    }
}

fn with_errno(kind: io::ErrorKind, message: String, errno: Option<Errno>) -> io::Error {
    io::Error::new(kind, Detail { message, os_error: errno.map(Into::into), mounts_unchanged: false })
}

/// The errno behind an error, also after [`IoContext::context`], and of one that arose in a sandbox's init.
pub fn errno(error: &io::Error) -> Option<Errno> {
    Errno::from_io_error(detail(error).and_then(|detail| detail.os_error.as_ref()).unwrap_or(error))
}

pub fn is_out_of_fds(error: &io::Error) -> bool {
    matches!(errno(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Marks an error for [`mounts_unchanged`].
pub fn before_any_change(error: &io::Error) -> io::Error {
    let os_error = errno(error).map(Into::into);
    io::Error::new(error.kind(), Detail { message: error.to_string(), os_error, mounts_unchanged: true })
}

/// Whether a failed `Sandbox::swap` or `rotate_upper` is known to have changed nothing. Otherwise init may
/// have mounted the new layers, or may still do so, and the sandbox must be ended.
pub fn mounts_unchanged(error: &io::Error) -> bool {
    detail(error).is_some_and(|detail| detail.mounts_unchanged)
}

/// An error in another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub errno: Option<i32>,
}

impl From<&io::Error> for Failure {
    fn from(error: &io::Error) -> Self {
        Self { message: error.to_string(), errno: errno(error).map(Errno::raw_os_error) }
    }
}
