//! A session's list of checkpoints, and the lower layers that they keep. `branch.rs` takes a checkpoint.

use std::collections::HashMap;
use std::sync::Arc;

use execd_bwrap::Sandbox;
use uuid::Uuid;

use super::Session;
use super::message::Message;
use super::mounts::SessionMounts;
use super::next_uppers::NextUppers;
use crate::error::Error;
use crate::pool::Checkpoint;

/// A closure that the actor runs on its checkpoints. It gets an error if the session has been deleted.
pub type CheckpointOp = Box<dyn FnOnce(Result<&mut Checkpoints, Error>) + Send>;

#[derive(Default)]
pub struct Checkpoints {
    /// Oldest first.
    list: Vec<Arc<Checkpoint>>,
    /// How many of them use each lower layer.
    users: HashMap<String, usize>,
    bytes: u64,
    next_uppers: Option<NextUppers>,
}

impl Checkpoints {
    pub fn add(&mut self, checkpoint: Arc<Checkpoint>) {
        for lower in checkpoint.lower_layers() {
            let users = self.users.entry(lower.name().into()).or_default();
            self.bytes += if *users == 0 { lower.bytes() } else { 0 };
            *users += 1;
        }
        self.list.push(checkpoint);
    }

    fn position(&self, id: &str) -> Result<usize, Error> {
        let found = id.parse().ok().and_then(|id: Uuid| self.list.iter().rposition(|kept| kept.id == id));
        found.ok_or_else(|| Error::NoCheckpoint(id.into()))
    }

    fn remove(&mut self, id: &str) -> Result<(), Error> {
        let removed = self.list.remove(self.position(id)?);
        // They lie on its layers.
        self.take_next_uppers(removed.id);
        for lower in removed.lower_layers() {
            let users = self.users.get_mut(lower.name()).expect("it was counted when it was added");
            *users -= 1;
            if *users == 0 {
                self.users.remove(lower.name());
                self.bytes -= lower.bytes();
            }
        }
        Ok(())
    }

    /// They replace any others, unless their checkpoint has been deleted meanwhile.
    pub fn keep_next_uppers(&mut self, next: NextUppers) {
        if self.list.iter().rev().any(|kept| kept.id == next.checkpoint) {
            self.next_uppers = Some(next);
        }
    }

    /// Drops those of any other sandbox, which would keep the workspace's filesystem busy.
    pub fn follow_sandbox(&mut self, sandbox: Option<&Arc<Sandbox>>) {
        self.next_uppers.take_if(|next| !sandbox.is_some_and(|sandbox| next.are_in(sandbox)));
    }

    pub fn take_next_uppers(&mut self, checkpoint: Uuid) -> Option<NextUppers> {
        self.next_uppers.take_if(|next| next.checkpoint == checkpoint)
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    /// The size of their layers and of the lower layers of `mounts`, each counted once.
    pub fn bytes_with(&self, mounts: &SessionMounts) -> u64 {
        let mounted = mounts.overlays().flat_map(|(_, layer)| &layer.lower_layers);
        let others = mounted.filter(|lower| !self.users.contains_key(lower.name()));
        self.bytes + others.map(|lower| lower.bytes()).sum::<u64>()
    }
}

impl Session {
    /// Runs `work` in the actor. Checkpoints last until the session is deleted or expires.
    pub(super) async fn use_checkpoints<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Checkpoints) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.check_overlay()?;
        self.ask(|reply| {
            Message::UseCheckpoints(Box::new(|checkpoints| {
                let _ = reply.send(checkpoints.and_then(work));
            }))
        })
        .await
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Arc<Checkpoint>>, Error> {
        self.use_checkpoints(|checkpoints| Ok(checkpoints.list.clone())).await
    }

    pub(crate) async fn find_checkpoint(&self, id: &str) -> Result<Arc<Checkpoint>, Error> {
        let id = id.to_owned();
        self.use_checkpoints(move |checkpoints| Ok(checkpoints.list[checkpoints.position(&id)?].clone()))
            .await
    }

    pub async fn delete_checkpoint(&self, id: String) -> Result<(), Error> {
        self.use_checkpoints(move |checkpoints| checkpoints.remove(&id)).await
    }
}
