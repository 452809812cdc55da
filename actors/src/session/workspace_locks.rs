//! Keeps commits to one workspace, or to nested ones, from interleaving.

use std::path::PathBuf;

use tokio::sync::watch;

use crate::host_writes::overlap;

#[derive(Default)]
pub struct WorkspaceLocks(watch::Sender<Vec<PathBuf>>);

pub struct WorkspaceLock<'a> {
    locks: &'a WorkspaceLocks,
    paths: Vec<PathBuf>,
}

impl WorkspaceLocks {
    /// Takes all of `paths` at once, so that two commits cannot each hold what the other needs.
    pub async fn lock(&self, paths: Vec<PathBuf>) -> WorkspaceLock<'_> {
        let mut released = self.0.subscribe();
        let take = |held: &mut Vec<PathBuf>| {
            let free = !held.iter().any(|other| paths.iter().any(|path| overlap(path, other)));
            if free {
                held.extend(paths.iter().cloned());
            }
            free
        };
        while !self.0.send_if_modified(take) {
            let _ = released.changed().await;
        }
        WorkspaceLock { locks: self, paths }
    }
}

impl Drop for WorkspaceLock<'_> {
    fn drop(&mut self) {
        self.locks.0.send_modify(|held| held.retain(|path| !self.paths.contains(path)));
    }
}
