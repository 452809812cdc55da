//! Why an operation on layers fails or is refused.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum LayerError {
    /// A filter is malformed, or names what is not there.
    #[error("{0}")]
    Invalid(String),
    /// The operation would be wrong or unsafe. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// `paths` holds the first thousand.
    #[error("the workspace has changed at {count} of the paths to commit; nothing was committed")]
    Conflict { count: usize, paths: Vec<PathBuf> },
    #[error("the diff would exceed diff_max_bytes ({limit})")]
    TooLarge { limit: u64 },
    #[error("there are more than {limit} changes to list")]
    TooMany { limit: usize },
    #[error(
        "the checkpoint's copy would take the session's layers past their cap; delete a checkpoint first"
    )]
    OverQuota,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Bounds the paths that one operation keeps in memory. Long names, nested deeply, cost a layer
/// little, but each path below them repeats them all.
#[derive(Default)]
pub(crate) struct NameBudget(usize);

impl NameBudget {
    const MAX_MIB: usize = 256;

    pub(crate) fn spend(&mut self, directory: &Path, name: &OsStr) -> Result<(), LayerError> {
        self.0 += directory.as_os_str().len() + name.len();
        if self.0 <= Self::MAX_MIB << 20 {
            return Ok(());
        }
        Err(LayerError::Refused(format!("the changed paths add up to more than {} MiB", Self::MAX_MIB)))
    }
}
