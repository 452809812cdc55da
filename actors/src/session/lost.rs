//! Finds out whether a session's workspaces are still the directories that it began on.

use std::sync::Arc;
use std::time::Duration;

use execd_layers::{LayerError, LostWorkspace};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Session;
use super::mounts::SessionMounts;
use crate::error::Error;

/// A description does not wait longer for a filesystem that hangs.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// Bounds the threads that a hung filesystem can hold, however often clients poll.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

impl SessionMounts {
    /// Each lost workspace, with its index. This blocks.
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
        let mounts = self.mounts();
        match spawn_blocking(move || mounts.first_lost_workspace()).await? {
            Some(lost) => Err(LayerError::from(lost).into()),
            None => Ok(()),
        }
    }

    /// For each session, its first lost workspace. If a filesystem does not answer in time, none is named.
    pub async fn lost_workspaces(sessions: &[Self]) -> Vec<Option<LostWorkspace>> {
        let all_mounts: Vec<Arc<SessionMounts>> = sessions.iter().map(Self::mounts).collect();
        let look = async {
            let permit = LOOKUPS.acquire().await.ok()?;
            let look = move || {
                let _permit = permit;
                all_mounts.iter().map(|mounts| mounts.first_lost_workspace()).collect()
            };
            spawn_blocking(look).await.ok()
        };
        timeout(LOOKUP_TIMEOUT, look).await.ok().flatten().unwrap_or_else(|| vec![None; sessions.len()])
    }
}
