//! The order in which a session's work goes ahead, and the tokens that it holds meanwhile.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use execd_budget::check_queue;
use execd_bwrap::Sandbox;
use execd_conf::Settings;
use execd_layers::Layer;
use execd_shell::{Launcher, Shell, Snapshot};
use ractor::ActorRef;
use tokio_util::sync::CancellationToken;

use super::actor::{Message, Reply};
use super::ending::end_if_panicking;
use super::mounts::SessionMounts;
use super::run::Run;
use crate::host_writes;
use crate::pool::SessionPlan;
use crate::store::SessionDirectory;

pub enum Work {
    Shared,
    /// Shared too, and comes with a shell.
    Run(Arc<Run>),
    /// Comes with the session's own shell.
    Exclusive,
    /// The same, and stops the work that is in its way.
    Urgent,
}

/// A first-come, first-served readers-writer gate. Nothing overtakes, so exclusive work is not starved.
pub struct Gate<T> {
    waiting: VecDeque<(bool, T)>,
    shared: usize,
    exclusive: bool,
}

impl<T> Gate<T> {
    pub fn new() -> Self {
        Self { waiting: VecDeque::new(), shared: 0, exclusive: false }
    }

    fn enqueue(&mut self, exclusive: bool, waiter: T) {
        self.waiting.push_back((exclusive, waiter));
    }

    /// The next waiter, if it may go ahead now.
    pub fn peek(&mut self, has_given_up: impl Fn(&T) -> bool) -> Option<&T> {
        while self.waiting.pop_front_if(|(_, waiter)| has_given_up(waiter)).is_some() {}
        let (exclusive, waiter) = self.waiting.front()?;
        (!(self.exclusive || *exclusive && self.shared > 0)).then_some(waiter)
    }

    /// Lets in the waiter that `peek` has just shown. It must `leave` later.
    pub fn admit(&mut self) -> Option<T> {
        let (exclusive, waiter) = self.waiting.pop_front()?;
        self.exclusive = exclusive;
        self.shared += usize::from(!exclusive);
        Some(waiter)
    }

    pub fn leave(&mut self) {
        if !std::mem::take(&mut self.exclusive) {
            self.shared -= 1;
        }
    }

    pub fn is_exclusive(&self) -> bool {
        self.exclusive
    }

    pub fn has_admitted(&self) -> bool {
        self.exclusive || self.shared > 0
    }

    pub fn is_in_use(&self) -> bool {
        self.has_admitted() || !self.waiting.is_empty()
    }
}

pub struct Waiter {
    pub work: Work,
    pub reply: Reply<Admission>,
    /// The generation of `host_writes` when it arrived. It must see all writes up to that.
    pub generation: u64,
}

impl Gate<Waiter> {
    /// Queues the work, or refuses it if the queue is full. One reset or rollback always gets in,
    /// since it clears the way.
    pub fn join(&mut self, work: Work, reply: Reply<Admission>, settings: &Settings) {
        if check_queue(self.waiting.len(), settings).is_err() {
            self.waiting.retain(|(_, waiter)| !waiter.reply.is_closed());
        }
        match check_queue(self.waiting.len(), settings) {
            Err(full) if !matches!(work, Work::Urgent) || self.has_urgent_waiter() => {
                drop(reply.send(Err(full.into())))
            }
            _ => {
                let is_exclusive = matches!(work, Work::Exclusive | Work::Urgent);
                self.enqueue(is_exclusive, Waiter { work, reply, generation: host_writes::generation() });
            }
        }
    }

    pub fn has_urgent_waiter(&self) -> bool {
        self.waiting
            .iter()
            .any(|(_, Waiter { work, reply, .. })| matches!(work, Work::Urgent) && !reply.is_closed())
    }
}

/// A turn in a session. Dropping it lets the next in.
pub struct Admission {
    pub(super) actor: ActorRef<Message>,
    pub(super) footing: Arc<SessionMounts>,
    /// Keeps the layers on disk until the work is done, even if the session is deleted.
    pub(super) _directory: Option<Arc<SessionDirectory>>,
    pub(super) damage: Option<String>,
    pub(super) sandbox: Option<Arc<Sandbox>>,
    pub(super) lease: Option<Lease>,
    /// Cancelled when the session is deleted, reset or rolled back. Long work should give up then.
    pub deleted: CancellationToken,
}

impl Admission {
    /// The session's own shell, if this is exclusive work and the shell has not ended.
    pub(super) fn shell(&mut self) -> Option<&mut Shell> {
        self.lease.as_mut()?.shell.as_mut()
    }

    /// Lets the processes go on, and sends the shell back to its directory.
    pub(super) async fn resume(mut self) {
        execd_sys::failpoint::hit("resume");
        if let Some(sandbox) = &self.sandbox {
            drop(sandbox.resume().await);
        }
        if let Some(shell) = self.shell() {
            shell.step_in().await;
        }
    }

    pub(super) fn layer(&self, index: usize) -> Result<Layer, crate::error::Error> {
        self.footing.layers.get(index).cloned().flatten().ok_or_else(|| {
            let cause = self.damage.as_deref().unwrap_or("they are missing");
            execd_layers::LayerError::Refused(format!("the session's layers may be damaged: {cause}")).into()
        })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if self.lease.is_some() {
            end_if_panicking(&self.actor);
        }
        // The shell goes back first, so that the next in line finds it.
        self.lease = None;
        drop(self.actor.cast(Message::Leave));
    }
}

/// The use of a shell: the session's own, which goes back when this is dropped, or a spare one.
pub struct Lease {
    /// Set for the session's own shell.
    pub owner: Option<ActorRef<Message>>,
    pub launcher: Arc<Launcher>,
    pub plan: Arc<SessionPlan>,
    pub shell: Option<Shell>,
    pub snapshot: Option<Snapshot>,
}

impl Lease {
    fn workspace(&self) -> &Path {
        self.plan.workspace()
    }

    /// The shell, started from the last snapshot if it has ended or never began.
    pub async fn ready_shell(&mut self) -> std::io::Result<&mut Shell> {
        let shell = match self.shell.take().filter(Shell::is_ready) {
            Some(shell) => shell,
            None => {
                self.launcher.resume(self.workspace(), self.snapshot.as_ref(), self.owner.is_none()).await?
            }
        };
        Ok(self.shell.insert(shell))
    }

    /// Waits for the shell to save its state, then gives it back.
    pub async fn settle(mut self) {
        if let Some(shell) = &mut self.shell
            && let Some(snapshot) = shell.settle().await
        {
            self.snapshot = Some(snapshot);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(owner) = &self.owner {
            let shell = self.shell.take().filter(Shell::is_ready).map(Box::new);
            drop(owner.cast(Message::ShellBack(shell, self.snapshot.take())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit_all(gate: &mut Gate<&'static str>) -> Vec<&'static str> {
        std::iter::from_fn(|| gate.peek(|name| *name == "gone").is_some().then(|| gate.admit())?).collect()
    }

    #[test]
    fn shared_work_overlaps_and_exclusive_work_keeps_its_place() {
        let mut gate = Gate::new();
        for (exclusive, name) in [(false, "run"), (false, "diff"), (true, "commit"), (false, "later")] {
            gate.enqueue(exclusive, name);
        }
        assert_eq!(admit_all(&mut gate), ["run", "diff"]);
        gate.leave();
        assert!(admit_all(&mut gate).is_empty());
        gate.leave();
        assert_eq!(admit_all(&mut gate), ["commit"]);
        gate.leave();
        assert_eq!(admit_all(&mut gate), ["later"]);
    }

    #[test]
    fn a_waiter_that_gave_up_holds_no_one_back() {
        let mut gate = Gate::new();
        for (exclusive, name) in [(false, "run"), (true, "gone"), (false, "later")] {
            gate.enqueue(exclusive, name);
        }
        assert_eq!(admit_all(&mut gate), ["run", "later"]);
    }
}
