//! The parts of a session that last only as long as its sandbox.

use std::path::Path;
use std::sync::Arc;

use execd_budget::Reservation;
use execd_bwrap::{Exiting, Sandbox};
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
    /// Runs in progress hold the sandbox too, so dropping a reference would not end it.
    sandbox: KillOnDrop,
    death_watch: Option<AbortOnDropHandle<()>>,
    _slot: Reservation,
}

impl Live {
    pub fn new(launcher: Arc<Launcher>, workspace: &Path, main_shell: MainShell, slot: Reservation) -> Self {
        let sandbox = KillOnDrop(launcher.executor().clone());
        Self { main_shell, launcher, sandbox, workspace: workspace.into(), death_watch: None, _slot: slot }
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
        self.launcher = launcher;
        self.workspace = workspace.into();
        // Before the kill, which the old watch would report as a crash.
        self.watch_for_death(actor);
        self.sandbox = KillOnDrop(self.sandbox().clone());
    }

    /// Begins to end the sandbox.
    pub fn end(self, cause: Cause) -> EndingSandbox {
        let Self { main_shell, sandbox, .. } = self;
        // Only after a delete does a client wait for the processes, and for nothing else.
        let exit = (cause == Cause::Deleted).then(|| sandbox.0.exit());
        if exit.is_none() {
            sandbox.0.kill();
        }
        EndingSandbox { sandbox, exit, _main_shell: main_shell }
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

struct KillOnDrop(Arc<Sandbox>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.kill();
    }
}

/// The sandbox of a session that has ended.
pub struct EndingSandbox {
    sandbox: KillOnDrop,
    exit: Option<Exiting>,
    /// Kept so that it does not wake, and spend time on an orderly exit.
    _main_shell: MainShell,
}

impl EndingSandbox {
    /// Resolves once none of the session's own processes remains.
    pub async fn processes_ended(&mut self) {
        if let Some(exit) = self.exit.take()
            && exit.wait().await
        {
            return;
        }
        self.sandbox.0.kill();
        self.sandbox.0.gone().await;
    }

    /// Resolves once its mounts and cgroups are gone too. It must come after `processes_ended`.
    pub async fn gone(self) {
        self.sandbox.0.kill();
        self.sandbox.0.gone().await;
    }
}
