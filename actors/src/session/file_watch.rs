//! Follows the changes to an overlay's files, across checkpoints and rollbacks.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use execd_layers::{ChangeKind, EntryKind};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::file_watcher::UpperWatcher;
use super::mounts::SessionMounts;
use super::{Session, Status};
use crate::error::Error;

/// Each takes a thread and an inotify instance, of which a user has 128 by default.
const MAX_WATCHES: usize = 64;
/// Changes to one path within this time make one event.
const DEBOUNCE: Duration = Duration::from_millis(10);

pub enum WatchEvent {
    /// A deleted path has no kind.
    Change { path: PathBuf, change: ChangeKind, kind: Option<EntryKind> },
    /// Some changes have no event, for this reason.
    Missed(String),
}

/// Dropping it ends the watch.
pub struct FileWatch {
    events: mpsc::Receiver<Result<Vec<WatchEvent>, Error>>,
    _task: AbortOnDropHandle<()>,
}

impl FileWatch {
    /// Nothing follows an error. This is cancel safe.
    pub async fn next(&mut self) -> Result<Vec<WatchEvent>, Error> {
        self.events.recv().await.unwrap_or_else(|| Err(Error::Ended("its watch failed".into())))
    }
}

impl Session {
    /// Reports every change from now on to the overlay at `path`, or else to the first.
    pub async fn watch(&self, path: Option<&Path>) -> Result<FileWatch, Error> {
        let index = self.overlays(path)?[0];
        let full =
            || Error::TooMany(format!("{MAX_WATCHES} watches are open, which is the most; close one first"));
        let slot = self.0.shared.watches.take(MAX_WATCHES).ok_or_else(full)?;
        let started = self.follow(index, false).await?;
        let session = self.clone();
        let (sender, events) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let Err(error) = session.relay(index, started, &sender).await;
            let _ = sender.send(Err(error)).await;
            drop(slot);
        });
        Ok(FileWatch { events, _task: AbortOnDropHandle::new(task) })
    }

    /// If `is_new`, all that is in the upper layer already is reported as a change.
    async fn follow(&self, index: usize, is_new: bool) -> Result<(UpperWatcher, Arc<SessionMounts>), Error> {
        let admission = self.share().await?;
        let layer = admission.sandbox.as_ref().ok_or_else(|| self.has_ended()).and(admission.layer(index))?;
        let watcher = spawn_blocking(move || UpperWatcher::start(&layer, is_new)).await??;
        Ok((watcher, admission.mounts.clone()))
    }

    async fn relay(
        &self,
        index: usize,
        (mut watcher, mut mounts): (UpperWatcher, Arc<SessionMounts>),
        sender: &mpsc::Sender<Result<Vec<WatchEvent>, Error>>,
    ) -> Result<std::convert::Infallible, Error> {
        let mut summary = self.0.summary.clone();
        loop {
            let version = mounts.upper_versions[index];
            let discarded_uppers = mounts.discarded_uppers;
            let is_replaced = |now: &SessionMounts| now.upper_versions.get(index) != Some(&version);
            let is_over = tokio::select! {
                () = watcher.changed() => false,
                _ = summary.wait_for(|now| now.status != Status::Active || is_replaced(&now.mounts)) => true,
            };
            tokio::time::sleep(DEBOUNCE).await;
            let mut events;
            (events, watcher) = spawn_blocking(move || (watcher.read(is_over), watcher)).await?;
            // An upper layer that is being removed would seem to lose every file.
            let now = self.summary();
            if now.status != Status::Active {
                return Err(self.has_ended());
            }
            if is_replaced(&now.mounts) && now.mounts.discarded_uppers != discarded_uppers {
                events.clear();
            }
            if is_over {
                (watcher, mounts) = self.follow(index, true).await?;
                if mounts.discarded_uppers != discarded_uppers {
                    events.push(WatchEvent::Missed("the session was reset or rolled back".into()));
                } else if mounts.upper_versions[index] > version + 1 {
                    events.push(WatchEvent::Missed(
                        "checkpoints came faster than they could be followed".into(),
                    ));
                }
            }
            if !events.is_empty() {
                let _ = sender.send(Ok(events)).await;
            }
        }
    }
}
