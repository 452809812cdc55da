//! A live session's sandbox, and the lending of its shell.

use std::sync::Arc;

use execd_budget::Reservation;
use execd_shell::{Launcher, Shell, Snapshot};
use ractor::ActorRef;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::actor::Message;
use super::admission::Lease;
use super::ending::Cause;
use crate::pool::SessionPlan;

/// Where the session's own shell is.
pub enum Seat {
    /// `None` if it has ended. The next run starts another.
    Free(Option<Box<Shell>>),
    Lent,
    /// Nothing is admitted now, so that what comes next sees the state that the last run left.
    Saving,
}

/// What only a session with a sandbox has.
pub struct Live {
    pub launcher: Arc<Launcher>,
    pub plan: Arc<SessionPlan>,
    pub seat: Seat,
    pub snapshot: Option<Snapshot>,
    /// Tells the actor if the sandbox ends by itself.
    death_watch: Option<AbortOnDropHandle<()>>,
    _slot: Reservation,
}

impl Live {
    pub fn new(
        launcher: Arc<Launcher>,
        plan: Arc<SessionPlan>,
        shell: Shell,
        snapshot: Option<Snapshot>,
        slot: Reservation,
    ) -> Self {
        Self {
            launcher,
            plan,
            seat: Seat::Free(Some(Box::new(shell))),
            snapshot,
            death_watch: None,
            _slot: slot,
        }
    }

    pub fn watch_for_death(&mut self, actor: ActorRef<Message>) {
        let gone = self.launcher.sandbox.gone();
        self.death_watch = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            gone.await;
            drop(actor.cast(Message::End(Cause::Crashed, oneshot::channel().0.into())));
        })));
    }

    /// The session's own shell if it is wanted and free, or else the means to start a spare.
    pub fn lend(&mut self, actor: &ActorRef<Message>, wants_own: bool) -> Lease {
        let (owner, shell) = match &mut self.seat {
            Seat::Free(shell) if wants_own => (Some(actor.clone()), shell.take().map(|shell| *shell)),
            _ => (None, None),
        };
        if owner.is_some() {
            self.seat = Seat::Lent;
        }
        Lease {
            owner,
            launcher: self.launcher.clone(),
            plan: self.plan.clone(),
            shell,
            snapshot: self.snapshot.clone(),
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        // Runs in progress hold the sandbox too, so dropping our share would not end it.
        self.launcher.sandbox.kill();
    }
}
