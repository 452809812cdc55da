//! Commits a session's layers while nothing else writes to them.

use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use execd_bwrap::Sandbox;
use execd_conf::Profile;
use execd_layers::{CommitOptions, CommitPart, CommitReport, Layer, MountContext, Strategy};
use execd_sys::process::SubordinateIds;
use tokio::task::spawn_blocking;

use super::admission::{Admission, Work};
use super::{Session, Status};
use crate::error::Error;
use crate::host_writes;

#[derive(Default)]
pub struct CommitRequest {
    /// The overlay to commit. If absent, all that are persisted.
    pub path: Option<PathBuf>,
    pub strategy: Strategy,
    /// Commits only these paths. A relative path is applied to every overlay.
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
        if request.reset_after && (request.paths.is_some() || request.strategy == Strategy::SkipExisting) {
            let cause = "reset_upper_after would discard the changes that `paths` or skip-existing leave out";
            return Err(Error::Invalid(cause.into()));
        }
        let selected = self.select(&request)?;
        let session = self.clone();
        self.run_operation("commit", async move { session.commit_selected(selected, request).await }).await
    }

    fn select(&self, request: &CommitRequest) -> Result<Vec<SelectedLayer>, Error> {
        let mut indices = self.persisted(request.path.as_deref())?;
        indices.retain(|index| Some(*index) != self.spec().root_index());
        if indices.is_empty() {
            let cause =
                "a commit writes only to host workspaces; to keep changes to an image, take a snapshot";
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
            let within =
                innermost.and_then(|index| path.strip_prefix(root(index)).ok()).unwrap_or(Path::new(path));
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
        request: CommitRequest,
    ) -> Result<CommitReport, Error> {
        let mut admission = self.exclude(Work::Exclusive).await?;
        let layers =
            selected.iter().map(|layer| admission.layer(layer.index)).collect::<Result<Vec<_>, _>>()?;
        let workspaces: Vec<_> = layers.iter().map(|layer| layer.origin.workspace.clone()).collect();
        let lock = self.0.shared.commits.lock(workspaces.clone()).await;

        if let Some(shell) = admission.shell() {
            shell.step_out().await;
            shell.settle().await;
        }
        let sandbox = admission.sandbox.clone();
        let shell = admission.shell().map(|shell| shell.pid());
        let indices: Vec<_> = selected.iter().map(|layer| layer.index).collect();
        let committed = async {
            if let Some(sandbox) = &sandbox {
                pause(sandbox, request.reset_after.then(|| (indices.clone(), shell))).await?;
                // A renamed directory is copied through the overlay, which must not copy what it has cached.
                sandbox.refresh().await?;
            }
            let report =
                self.apply(selected.into_iter().zip(layers).collect(), request.strategy, sandbox).await?;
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
        layers: Vec<(SelectedLayer, Layer)>,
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
        let view = sandbox.and_then(|sandbox| sandbox.view());
        let is_container = self.spec().profile == Profile::Container;
        spawn_blocking(move || {
            let protected: Vec<_> =
                layers.iter().map(|(_, layer)| shared.host.protected(&layer.origin.workspace)).collect();
            let on_growth = |bytes| meter.raise_cap(bytes);
            let parts =
                layers.iter().zip(&protected).map(|((SelectedLayer { index, paths }, layer), protected)| {
                    let merged = view.as_ref().map(|view| view.mounts[*index].as_fd());
                    CommitPart {
                        layer,
                        context: MountContext { merged, protected, on_growth: &on_growth },
                        paths: paths.clone(),
                    }
                });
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
        self.mount(admission, swaps, false).await?;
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
