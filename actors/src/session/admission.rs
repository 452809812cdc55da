//! The order in which a session's work goes ahead, and the admission that it holds meanwhile.

use std::collections::VecDeque;
use std::sync::Arc;

use execd_budget::check_queue;
use execd_bwrap::Sandbox;
use execd_conf::Settings;
use execd_layers::Layer;
use execd_shell::{Shell, ShellLease};
use ractor::ActorRef;

use super::cancel::Cancel;
use super::message::{Message, Reply};
use super::mounts::SessionMounts;
use super::run::Run;
use crate::host_writes;
use crate::store::SessionDirectory;

pub enum Work {
    Shared,
    /// Shared too, and comes with a shell.
    Run(Arc<Run>),
    /// Comes with the main shell.
    Exclusive,
    /// Exclusive work that stops the work in its way: a reset or a rollback.
    Preemptive,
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
            Err(full) if !matches!(work, Work::Preemptive) || self.has_preemptive_waiter() => {
                let _ = reply.send(Err(full.into()));
            }
            _ => {
                let is_exclusive = matches!(work, Work::Exclusive | Work::Preemptive);
                self.enqueue(is_exclusive, Waiter { work, reply, generation: host_writes::generation() });
            }
        }
    }

    pub fn has_preemptive_waiter(&self) -> bool {
        self.waiting
            .iter()
            .any(|(_, Waiter { work, reply, .. })| matches!(work, Work::Preemptive) && !reply.is_closed())
    }
}

/// The right to work in a session. Dropping it lets the next waiter in.
pub struct Admission {
    /// The actor to which `Leave` is still owed.
    pub(super) actor: Option<ActorRef<Message>>,
    pub(super) mounts: Arc<SessionMounts>,
    /// Keeps the layers on disk until the work is done, even if the session is deleted.
    pub(super) _directory: Option<Arc<SessionDirectory>>,
    pub(super) damage: Option<String>,
    pub(super) sandbox: Option<Arc<Sandbox>>,
    pub(super) lease: Option<ShellLease>,
    /// Fires when the session is deleted, reset or rolled back. Long work should give up then.
    pub cancel: Cancel,
}

impl Admission {
    /// The main shell, if this is exclusive work and the shell has not ended.
    pub(super) fn shell(&mut self) -> Option<&mut Shell> {
        self.lease.as_mut()?.shell()
    }

    /// Drops it without sending `Leave`, for a caller that tells the actor in a message of its own.
    pub(super) fn release_silently(mut self) {
        self.actor = None;
    }

    /// Lets the processes go on, and sends the shell back to its directory.
    pub(super) async fn resume(mut self) {
        execd_sys::failpoint::hit("resume");
        if let Some(sandbox) = &self.sandbox {
            let _ = sandbox.resume().await;
        }
        if let Some(shell) = self.shell() {
            shell.step_in().await;
        }
    }

    pub(super) fn layer(&self, index: usize) -> Result<Layer, crate::error::Error> {
        self.mounts.layers.get(index).cloned().flatten().ok_or_else(|| {
            let cause = self.damage.as_deref().unwrap_or("they are missing");
            execd_layers::LayerError::Refused(format!("the session's layers may be damaged: {cause}")).into()
        })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        // The lease reports first, so that the next waiter finds the shell, or else that the session has ended.
        self.lease = None;
        if let Some(actor) = &self.actor {
            let _ = actor.cast(Message::Leave);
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
