//! Finds out whether a session's workspaces are still the directories that it began on.

use std::sync::Arc;
use std::time::Duration;

use execd_layers::{LayerError, LostWorkspace};
use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::timeout;

use super::Session;
use super::mounts::SessionMounts;
use crate::error::Error;

/// A description does not wait longer for a filesystem that hangs. Other requests wait as long as it takes.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// Bounds the threads that a hung filesystem can hold, however often clients poll.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

/// Each session's first lost workspace. A look-up keeps its permit until its thread returns.
async fn look_up(sessions: &[Session]) -> Result<Vec<Option<LostWorkspace>>, JoinError> {
    let all_mounts: Vec<Arc<SessionMounts>> = sessions.iter().map(Session::mounts).collect();
    if let [session] = sessions
        && let Some(lost) = session.0.shared.host.try_inspect(|_| all_mounts[0].first_lost_workspace())
    {
        return Ok(vec![lost]);
    }
    let permit = LOOKUPS.acquire().await.expect("the semaphore is never closed");
    let look = move || {
        let _permit = permit;
        all_mounts.iter().map(|mounts| mounts.first_lost_workspace()).collect()
    };
    spawn_blocking(look).await
}

impl SessionMounts {
    /// Each lost workspace, with its index. This blocks only through `lookup`.
    pub(super) fn lost_workspaces(&self) -> impl Iterator<Item = (usize, LostWorkspace)> {
        // Only a mount ties a session to a workspace without a layer.
        let mounted = self.plan.as_ref().filter(|_| self.sandbox.strong_count() > 0);
        self.layers.iter().enumerate().filter_map(move |(index, layer)| {
            let lost = match layer {
                Some(layer) => layer.lost_workspace(),
                None => mounted?.layout.lost_workspace(index),
            };
            Some((index, lost?))
        })
    }

    fn first_lost_workspace(&self) -> Option<LostWorkspace> {
        self.lost_workspaces().next().map(|(_, lost)| lost)
    }
}

impl Session {
    /// Refuses if any of its workspaces is lost.
    pub async fn check_workspaces(&self) -> Result<(), Error> {
        match look_up(std::slice::from_ref(self)).await?.pop().flatten() {
            Some(lost) => Err(LayerError::from(lost).into()),
            None => Ok(()),
        }
    }

    /// For each session, its first lost workspace. If a filesystem does not answer in time, none is named.
    pub async fn lost_workspaces(sessions: &[Self]) -> Vec<Option<LostWorkspace>> {
        let found = timeout(LOOKUP_TIMEOUT, look_up(sessions)).await.ok().and_then(Result::ok);
        found.unwrap_or_else(|| vec![None; sessions.len()])
    }
}
