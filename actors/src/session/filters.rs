//! Checks the filters of changes, diff and commit, and finds the overlay and the checkpoint that they name.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use execd_api::isolated as api;
use execd_layers::{Filters, Layer, Patterns};

use super::Session;
use super::admission::Admission;
use crate::error::Error;
use crate::pool::Checkpoint;

/// The longest name that a filesystem allows.
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone)]
enum Since {
    Fork,
    Checkpoint(Arc<Checkpoint>),
}

/// Filters that are well formed, before the work is admitted.
#[derive(Clone)]
pub(super) struct FilterRequest {
    /// The mount that holds `path`.
    pub mount: Option<PathBuf>,
    /// `path`, relative to that mount.
    pub directory: PathBuf,
    since: Option<Since>,
    exclude: Patterns,
    git: bool,
}

impl FilterRequest {
    /// Whether they may leave out any change to the overlays that they apply to.
    pub fn narrows(&self) -> bool {
        self.since.is_some() || !self.directory.as_os_str().is_empty() || !self.exclude.is_empty() || self.git
    }

    /// The filters for `layer`, which is that of the mount at `index`.
    pub fn for_layer(&self, index: usize, layer: &Layer, admission: &Admission) -> Filters {
        let since = self.since.as_ref().map(|since| match since {
            Since::Fork => layer.origin.fork_layers.clone(),
            Since::Checkpoint(checkpoint) => {
                let snapshot = checkpoint.layer_snapshots[index].as_ref();
                snapshot.expect("each overlay is in the checkpoint").lower_layers.clone()
            }
        });
        // A layer in memory goes with its sandbox.
        let is_readable = |layer: &&Layer| admission.sandbox.is_some() || layer.directory().is_some();
        let cancel = admission.cancel.token().clone();
        Filters {
            since,
            directory: self.directory.clone(),
            exclude: self.exclude.clone(),
            git: self.git,
            overlays: admission.mounts.layers.iter().flatten().filter(is_readable).cloned().collect(),
            is_cancelled: Some(Arc::new(move || cancel.is_cancelled())),
        }
    }
}

impl Session {
    pub(super) async fn check_filters(&self, filters: &api::Filters) -> Result<FilterRequest, Error> {
        let exclude = Patterns::from_request(&filters.exclude)?;
        let (mount, directory) =
            filters.path.as_ref().map(|path| self.split_path(path.as_ref())).transpose()?.unzip();
        let since = match filters.since.as_deref() {
            None => None,
            Some(api::Filters::SINCE_FORK) => Some(Since::Fork),
            Some(id) => Some(Since::Checkpoint(self.find_checkpoint(id).await?)),
        };
        Ok(FilterRequest {
            mount,
            directory: directory.unwrap_or_default(),
            since,
            exclude,
            git: filters.git,
        })
    }

    /// The innermost mount that holds `path`, and the rest of the path.
    fn split_path(&self, path: &Path) -> Result<(PathBuf, PathBuf), Error> {
        let is_malformed = |part: Component| match part {
            Component::ParentDir => true,
            name => {
                name.as_os_str().len() > MAX_NAME_BYTES || name.as_os_str().as_encoded_bytes().contains(&0)
            }
        };
        if path.components().any(is_malformed) {
            return Err(Error::Invalid(format!(
                "path {path:?} has a `..` segment, a NUL, or a name of more than {MAX_NAME_BYTES} bytes"
            )));
        }
        let holding = self.spec().mounts.iter().filter(|mount| path.starts_with(&mount.path));
        let Some(mount) = holding.max_by_key(|mount| mount.path.components().count()) else {
            return Err(Error::Invalid(format!(
                "path {path:?} is none of the session's mounts, and lies in none"
            )));
        };
        Ok((mount.path.clone(), path.components().skip(mount.path.components().count()).collect()))
    }
}
