//! The parts of a session that last only as long as its sandbox.

use std::path::Path;
use std::sync::Arc;

use execd_budget::Reservation;
use execd_bwrap::Sandbox;
use execd_shell::{Launcher, LeaseEnd, MainShell, ShellLease};
use ractor::ActorRef;
use tokio_util::task::AbortOnDropHandle;

use super::ending::Cause;
use super::message::Message;

pub struct Live {
    pub main_shell: MainShell,
    launcher: Arc<Launcher>,
    /// Where new shells start.
    workspace: Arc<Path>,
    death_watch: Option<AbortOnDropHandle<()>>,
    _slot: Reservation,
}

impl Live {
    pub fn new(launcher: Arc<Launcher>, workspace: &Path, main_shell: MainShell, slot: Reservation) -> Self {
        Self { main_shell, launcher, workspace: workspace.into(), death_watch: None, _slot: slot }
    }

    pub fn launcher(&self) -> &Arc<Launcher> {
        &self.launcher
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.launcher.executor()
    }

    /// Tells `actor` if the sandbox ends by itself.
    pub fn watch_for_death(&mut self, actor: ActorRef<Message>) {
        let gone = self.sandbox().gone();
        self.death_watch = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            gone.await;
            let _ = actor.cast(Message::end(Cause::Crashed));
        })));
    }

    /// Moves to the sandbox of `launcher`, and kills the old one.
    pub fn replace_sandbox(&mut self, launcher: Arc<Launcher>, workspace: &Path, actor: ActorRef<Message>) {
        let old = std::mem::replace(&mut self.launcher, launcher);
        self.workspace = workspace.into();
        // Before the kill, which the old watch would report as a crash.
        self.watch_for_death(actor);
        old.executor().kill();
    }

    /// The main shell if it is idle, and otherwise a spare.
    pub fn lend(&mut self, actor: &ActorRef<Message>) -> ShellLease {
        self.main_shell.lend(self.launcher.clone(), self.workspace.clone(), report_to(actor.clone()))
    }

    pub fn lend_spare(&mut self, actor: &ActorRef<Message>) -> ShellLease {
        self.main_shell.lend_spare(self.launcher.clone(), self.workspace.clone(), report_to(actor.clone()))
    }
}

fn report_to(actor: ActorRef<Message>) -> impl FnOnce(LeaseEnd) + Send + Sync {
    move |end| {
        let _ = actor.cast(match end {
            LeaseEnd::Returned(shell) => Message::ShellReturned(shell),
            LeaseEnd::Panicked => Message::end(Cause::Panicked),
        });
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        // Runs in progress hold the sandbox too, so dropping our reference would not end it.
        self.sandbox().kill();
    }
}
