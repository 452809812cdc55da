//! Commits a session's layers while nothing else writes to them.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use execd_bwrap::layer::{CommitOptions, CommitReport, Layer};
use execd_bwrap::{Sandbox, Upper};
use tokio::task::{JoinSet, spawn_blocking};

use super::actor::Message;
use super::{Session, Status};
use crate::Error;
use crate::metrics::timed;
use crate::workspace_locks::overlap;

#[derive(Default)]
pub struct CommitRequest {
    /// The overlay to commit. If absent, all that are persisted.
    pub path: Option<PathBuf>,
    /// Whether the session goes on with empty layers.
    pub reset_after: bool,
}

impl Session {
    pub async fn commit(&self, request: CommitRequest) -> Result<CommitReport, Error> {
        if !self.0.shared.settings.get().allow_commit {
            return Err(Error::NotSupported("commit is switched off by allow_commit".into()));
        }
        // In a task, so that a client who leaves cannot stop it half way.
        let session = self.clone();
        tokio::spawn(async move { timed("commit", session.commit_to_the_end(request)).await }).await?
    }

    async fn commit_to_the_end(&self, request: CommitRequest) -> Result<CommitReport, Error> {
        let indices = self.persisted(request.path.as_deref())?;
        let mut admission = self.exclude().await?;
        let layers = indices
            .iter()
            .map(|index| Ok((*index, admission.layer(*index)?)))
            .collect::<Result<Vec<_>, Error>>()?;
        let workspaces: Vec<_> = layers.iter().map(|(_, layer)| layer.origin.workspace.clone()).collect();
        let _lock = self.0.shared.commits.lock(workspaces.clone()).await;

        let sandbox = admission.sandbox.clone();
        let mut shell = admission.lease.as_mut().and_then(|lease| lease.shell.as_mut());
        if let Some(shell) = &mut shell {
            shell.step_out().await;
        }
        let holder_check = request.reset_after.then_some((indices, shell.as_ref().map(|shell| shell.pid())));
        let committed = async {
            if let Some(sandbox) = &sandbox {
                pause(sandbox, holder_check).await?;
                // A renamed directory is copied through the overlay, which must not copy what it has cached.
                sandbox.refresh().await?;
            }
            let report = self.apply(layers.clone(), sandbox.clone()).await?;
            for (index, layer) in layers.into_iter().filter(|_| request.reset_after) {
                self.replace_layer(index, layer, sandbox.as_deref()).await?;
            }
            Ok::<_, Error>(report)
        };
        let committed = committed.await;
        // Also after a failure, which may have changed part of the workspace.
        self.refresh_sessions_on(&workspaces).await;
        if let Some(sandbox) = &sandbox {
            drop(sandbox.resume().await);
        }
        if let Some(shell) = shell {
            shell.step_in().await;
        }
        if let Ok(CommitReport { added, modified, deleted, .. }) = &committed {
            tracing::info!(id = %self.id(), added, modified, deleted, "session committed");
        }
        committed
    }

    async fn apply(
        &self,
        layers: Vec<(usize, Layer)>,
        sandbox: Option<Arc<Sandbox>>,
    ) -> Result<CommitReport, Error> {
        let (has_writers, began, meter) =
            (self.meter().has_writers().await, self.created_at(), self.meter().clone());
        let (shared, view) = (self.0.shared.clone(), sandbox.and_then(|sandbox| sandbox.view()));
        spawn_blocking(move || {
            let mut report = CommitReport::default();
            for (index, layer) in layers {
                let options = CommitOptions {
                    merged: view.as_ref().map(|view| view.mounts[index].as_fd()),
                    protected: &shared.host.protected(&layer.origin.workspace),
                    privileged: shared.settings.get().allow_privileged_commit,
                    began,
                    has_writers,
                };
                let committed = layer.commit(&options, &mut report);
                meter.raise_cap(std::mem::take(&mut report.layer_growth));
                committed?;
            }
            Ok(report)
        })
        .await?
    }

    /// Emptying a mounted layer would lose later writes, so a new one is mounted in its place.
    async fn replace_layer(&self, index: usize, old: Layer, sandbox: Option<&Sandbox>) -> Result<(), Error> {
        let (old, new) = spawn_blocking(move || old.successor().map(|new| (old, new))).await??;
        if let (Some(sandbox), Some(blueprint)) = (sandbox, &self.0.blueprint) {
            sandbox.swap(index, blueprint.layout.mount(index, || Upper::Disk(new.directory.clone()))).await?;
        }
        let replaced = spawn_blocking(move || new.succeed(&old)).await?;
        // The session now writes where no diff or commit would look, so it must not go on.
        let new = replaced.inspect_err(|_| sandbox.map_or((), Sandbox::kill))?;
        drop(self.0.actor.cast(Message::LayerReplaced(index, Box::new(new))));
        self.meter().scan().await;
        Ok(())
    }

    /// Overlays cache what they have read of a workspace. This one's does too.
    async fn refresh_sessions_on(&self, workspaces: &[PathBuf]) {
        let is_affected = |session: &Session| {
            let mounted = session.0.blueprint.iter().flat_map(|blueprint| &blueprint.layout.workspaces);
            session.summary().status == Status::Active
                && mounted.into_iter().any(|theirs| workspaces.iter().any(|ours| overlap(ours, &theirs.path)))
        };
        let mut refreshes = JoinSet::new();
        for sandbox in self
            .0
            .shared
            .registry
            .iter()
            .filter(|session| is_affected(session))
            .flat_map(|session| session.0.sandbox.upgrade())
        {
            refreshes.spawn(async move { sandbox.refresh().await });
        }
        refreshes.join_all().await;
    }
}

/// Pauses the background processes. With `holder_check`, refuses if any uses those mounts.
async fn pause(sandbox: &Sandbox, holder_check: Option<(Vec<usize>, Option<i32>)>) -> Result<(), Error> {
    sandbox.pause().await?;
    let Some((mounts, shell)) = holder_check else { return Ok(()) };
    match sandbox.holders(mounts, shell).await?.join(", ") {
        holders if holders.is_empty() => Ok(()),
        holders => Err(Error::Busy(format!(
            "reset_upper_after would lose later writes by {holders}, which use the workspace; nothing was committed"
        ))),
    }
}
