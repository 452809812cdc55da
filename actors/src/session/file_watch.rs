//! Follows the changes to an overlay's files, across checkpoints and rollbacks.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use execd_layers::{ChangeKind, EntryKind};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::file_watcher::Follower;
use super::mounts::SessionMounts;
use super::{Session, Status};
use crate::error::Error;

/// Each takes a thread and an inotify instance, of which a user has 128 by default.
const MAX_WATCHES: usize = 64;
/// Changes to one path within this time make one event.
const GATHERING: Duration = Duration::from_millis(10);

pub enum WatchEvent {
    /// A deleted path has no kind.
    Change { path: PathBuf, change: ChangeKind, kind: Option<EntryKind> },
    /// Some changes have no event, for this reason.
    Missed(String),
}

/// Dropping it ends the watch.
pub struct Watch {
    events: mpsc::Receiver<Result<Vec<WatchEvent>, Error>>,
    _task: AbortOnDropHandle<()>,
}

impl Watch {
    /// An error is the last that comes. This is cancel safe.
    pub async fn next(&mut self) -> Result<Vec<WatchEvent>, Error> {
        self.events.recv().await.unwrap_or_else(|| Err(Error::Ended("its watch failed".into())))
    }
}

impl Session {
    /// Reports every change from now on to the overlay at `path`, or else to the first.
    pub async fn watch(&self, path: Option<&Path>) -> Result<Watch, Error> {
        let index = self.overlays(path)?[0];
        let full =
            || Error::TooMany(format!("{MAX_WATCHES} watches are open, which is the most; close one first"));
        let slot = self.0.shared.watches.take(MAX_WATCHES).ok_or_else(full)?;
        let (started, session, (sender, events)) =
            (self.follow(index, false).await?, self.clone(), mpsc::channel(1));
        let task = tokio::spawn(async move {
            let Err(error) = session.relay(index, started, &sender).await;
            drop((sender.send(Err(error)).await, slot));
        });
        Ok(Watch { events, _task: AbortOnDropHandle::new(task) })
    }

    /// If `is_new`, all that the top holds already is a change too.
    async fn follow(&self, index: usize, is_new: bool) -> Result<(Follower, Arc<SessionMounts>), Error> {
        let admission = self.share().await?;
        let layer = admission.sandbox.as_ref().ok_or_else(|| self.has_ended()).and(admission.layer(index))?;
        let follower = spawn_blocking(move || Follower::start(&layer, is_new)).await??;
        Ok((follower, admission.footing.clone()))
    }

    async fn relay(
        &self,
        index: usize,
        (mut follower, mut footing): (Follower, Arc<SessionMounts>),
        sender: &mpsc::Sender<Result<Vec<WatchEvent>, Error>>,
    ) -> Result<std::convert::Infallible, Error> {
        let mut summary = self.0.summary.clone();
        loop {
            let (top, rewinds) = (footing.tops[index], footing.rewinds);
            let has_moved = |now: &SessionMounts| now.tops.get(index) != Some(&top);
            let is_over = tokio::select! {
                () = follower.stirred() => false,
                _ = summary.wait_for(|now| now.status != Status::Active || has_moved(&now.footing)) => true,
            };
            tokio::time::sleep(GATHERING).await;
            let mut events;
            (events, follower) = spawn_blocking(move || (follower.read(is_over), follower)).await?;
            // A top that is being removed would seem to lose every file.
            let now = self.summary();
            if now.status != Status::Active {
                return Err(self.has_ended());
            }
            if has_moved(&now.footing) && now.footing.rewinds != rewinds {
                events.clear();
            }
            if is_over {
                (follower, footing) = self.follow(index, true).await?;
                if footing.rewinds != rewinds {
                    events.push(WatchEvent::Missed("the session was reset or rolled back".into()));
                } else if footing.tops[index] > top + 1 {
                    events.push(WatchEvent::Missed(
                        "checkpoints came faster than they could be followed".into(),
                    ));
                }
            }
            if !events.is_empty() {
                drop(sender.send(Ok(events)).await);
            }
        }
    }
}
