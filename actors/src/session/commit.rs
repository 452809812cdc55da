//! Commits a session's layers while nothing else writes to them.

use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use execd_api::isolated as api;
use execd_bwrap::Sandbox;
use execd_conf::Profile;
use execd_layers::{CommitOptions, CommitPart, CommitReport, Filters, Layer, MountContext, Strategy};
use execd_sys::process::SubordinateIds;
use tokio::task::spawn_blocking;

use super::admission::{Admission, Work};
use super::filters::FilterRequest;
use super::{Session, Status};
use crate::error::Error;
use crate::host_writes;

#[derive(Default)]
pub struct CommitRequest {
    /// Without a `path`, they apply to every overlay that is persisted.
    pub filters: api::Filters,
    pub strategy: Strategy,
    /// Commits only these paths. A relative one starts at the filters' `path`, or else at every overlay.
    pub paths: Option<Vec<PathBuf>>,
    /// Whether the session goes on with empty layers.
    pub reset_after: bool,
}

/// A layer to commit: its mount, and the paths chosen in it.
#[derive(Clone)]
struct SelectedLayer {
    index: usize,
    paths: Option<Vec<PathBuf>>,
}

impl Session {
    pub async fn commit(&self, request: CommitRequest) -> Result<CommitReport, Error> {
        if !self.0.shared.settings.get().allow_commit {
            return Err(Error::NotSupported("commit is switched off by allow_commit".into()));
        }
        if request.filters.since.is_some() {
            let cause = "a commit takes no `since`, as later changes may depend on earlier ones";
            return Err(Error::Invalid(cause.into()));
        }
        let filters = self.check_filters(&request.filters).await?;
        let is_partial =
            filters.narrows() || request.paths.is_some() || request.strategy == Strategy::SkipExisting;
        if request.reset_after && is_partial {
            let cause = "reset_upper_after would discard the changes that filters, `paths` or skip-existing leave out";
            return Err(Error::Invalid(cause.into()));
        }
        let selected = self.select(&request, &filters)?;
        let session = self.clone();
        let commit = async move { session.commit_selected(selected, filters, request).await };
        self.run_operation("commit", commit).await
    }

    fn select(&self, request: &CommitRequest, filters: &FilterRequest) -> Result<Vec<SelectedLayer>, Error> {
        let mut indices = self.persisted(filters.mount.as_deref())?;
        indices.retain(|index| !self.spec().is_stored(*index));
        if indices.is_empty() {
            let cause = "a commit writes only to host workspaces; to keep changes to an image or a snapshot, take a snapshot";
            return Err(Error::Invalid(cause.into()));
        }
        let mut selected: Vec<_> = indices
            .into_iter()
            .map(|index| SelectedLayer { index, paths: request.paths.as_ref().map(|_| Vec::new()) })
            .collect();
        let root = |index: usize| self.spec().mounts[index].path.as_path();
        for path in request.paths.iter().flatten() {
            if path.as_os_str().is_empty() || path.components().any(|part| part == Component::ParentDir) {
                return Err(Error::Invalid(format!("paths: {path:?} is empty or has a `..` segment")));
            }
            let containing =
                selected.iter().map(|layer| layer.index).filter(|index| path.starts_with(root(*index)));
            let innermost = containing.max_by_key(|index| root(*index).as_os_str().len());
            if path.is_absolute() && innermost.is_none() {
                return Err(Error::Invalid(format!(
                    "paths: {path:?} lies in no overlay that is being committed"
                )));
            }
            let within = innermost.and_then(|index| path.strip_prefix(root(index)).ok());
            let within = within.map_or_else(|| filters.directory.join(path), Path::to_owned);
            let within: PathBuf = within.components().filter(|part| *part != Component::CurDir).collect();
            let concerned =
                selected.iter_mut().filter(|layer| innermost.is_none_or(|index| index == layer.index));
            concerned.flat_map(|layer| &mut layer.paths).for_each(|paths| paths.push(within.clone()));
        }
        Ok(selected)
    }

    async fn commit_selected(
        &self,
        selected: Vec<SelectedLayer>,
        filters: FilterRequest,
        request: CommitRequest,
    ) -> Result<CommitReport, Error> {
        let mut admission = self.exclude(Work::Exclusive).await?;
        let indices: Vec<_> = selected.iter().map(|layer| layer.index).collect();
        let mut layers = Vec::new();
        for selected in selected {
            let layer = admission.layer(selected.index)?;
            let filters = filters.for_layer(selected.index, &layer, &admission);
            layers.push((selected, layer, filters));
        }
        let workspaces: Vec<_> = layers.iter().map(|(_, layer, _)| layer.origin.workspace.clone()).collect();
        let lock = self.0.shared.commits.lock(workspaces.clone()).await;

        if let Some(shell) = admission.shell() {
            shell.step_out().await;
            shell.settle().await;
        }
        let sandbox = admission.sandbox.clone();
        let shell = admission.shell().map(|shell| shell.pid());
        let committed = async {
            if let Some(sandbox) = &sandbox {
                pause(sandbox, request.reset_after.then(|| (indices.clone(), shell))).await?;
                // A renamed directory is copied through the overlay, which must not copy what it has cached.
                sandbox.refresh().await?;
            }
            let report = self.apply(layers, request.strategy, sandbox).await?;
            if request.reset_after {
                // The workspace has the changes, so a delete that came meanwhile is no failure of the commit.
                let emptied = self.empty(&mut admission, indices).await;
                if self.summary().status == Status::Active {
                    emptied?;
                }
            }
            Ok::<_, Error>(report)
        };
        let committed = committed.await;
        // Also after a failure, since others may have looked before it was undone.
        workspaces.iter().for_each(|workspace| host_writes::record(workspace));
        drop(lock);
        tokio::spawn(admission.resume());
        if let Ok(CommitReport { added, modified, deleted, .. }) = &committed {
            tracing::info!(id = %self.id(), added, modified, deleted, "session committed");
        }
        committed
    }

    async fn apply(
        &self,
        layers: Vec<(SelectedLayer, Layer, Filters)>,
        strategy: Strategy,
        sandbox: Option<Arc<Sandbox>>,
    ) -> Result<CommitReport, Error> {
        let shared = self.0.shared.clone();
        let meter = self.meter().clone();
        let store = self.store()?;
        let options = CommitOptions {
            strategy,
            privileged: shared.settings.get().allow_privileged_commit,
            began: self.manifest().began,
            has_writers: meter.has_writers().await,
        };
        let view = sandbox.map(|sandbox| sandbox.view()).transpose()?;
        let is_container = self.spec().profile == Profile::Container;
        spawn_blocking(move || {
            let protected: Vec<_> =
                layers.iter().map(|(_, layer, _)| shared.host.protected(&layer.origin.workspace)).collect();
            let on_growth = |bytes| meter.raise_cap(bytes);
            let parts = layers.iter().zip(&protected).map(
                |((SelectedLayer { index, paths }, layer, filters), protected)| {
                    let merged = view.as_ref().map(|view| view.mounts[*index].as_fd());
                    CommitPart {
                        layer,
                        context: MountContext { merged, protected, on_growth: &on_growth },
                        paths: paths.clone(),
                        filters: filters.clone(),
                    }
                },
            );
            let commit = || execd_layers::commit(&parts.collect::<Vec<_>>(), &options, &store.journals);
            Ok(if is_container { SubordinateIds::with_access(commit) } else { commit() }?)
        })
        .await?
    }

    /// Emptying a mounted layer would lose later writes, so a new one is mounted in its place.
    async fn empty(&self, admission: &mut Admission, indices: Vec<usize>) -> Result<(), Error> {
        let store = self.store()?;
        let swaps =
            self.swap_on_disk(admission, indices, move |_, layer| Ok(layer.empty(&store.layer_store)?))?;
        self.mount(admission, swaps, Vec::new(), false).await?;
        self.meter().scan().await;
        Ok(())
    }
}

/// Pauses the background processes. With `in_use_check`, refuses if any uses those mounts.
async fn pause(sandbox: &Sandbox, in_use_check: Option<(Vec<usize>, Option<i32>)>) -> Result<(), Error> {
    sandbox.pause().await?;
    let Some((mounts, shell)) = in_use_check else { return Ok(()) };
    match sandbox.mount_users(mounts, shell).await?.join(", ") {
        users if users.is_empty() => Ok(()),
        users => Err(Error::Busy(format!(
            "reset_upper_after would lose later writes by {users}, which use the workspace; nothing was committed"
        ))),
    }
}
