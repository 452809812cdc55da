//! What a session offers to a terminal or a command. Like a background run, their processes keep the
//! session working and hold no admission.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_bwrap::{Sandbox, SandboxConfig};
use execd_shell::Launcher;
use execd_sys::accounts::Accounts;
use execd_sys::process::Executor;
use ractor::ActorRef;

use super::message::Message;
use super::{Session, Status};
use crate::error::Error;

/// Keeps the session from idling out, and its layers watched, until it is dropped.
pub struct ActivityGuard {
    actor: ActorRef<Message>,
    launcher: Arc<Launcher>,
}

impl ActivityGuard {
    pub(super) fn new(actor: ActorRef<Message>, launcher: Arc<Launcher>) -> Self {
        Self { actor, launcher }
    }

    /// The sandbox that the session had when the guard was made.
    pub fn executor(&self) -> Arc<dyn Executor> {
        self.launcher.executor().clone()
    }

    /// Hold `Session::share` while starting a process in it, so that no checkpoint swaps its mounts meanwhile.
    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.launcher.executor()
    }

    /// The users and groups in the sandbox's `/etc`, as they are now. This blocks.
    pub fn accounts(&self) -> io::Result<Accounts> {
        Accounts::read_in(&self.sandbox().view()?.root)
    }

    pub(crate) fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    /// The program and the environment of the session's shells.
    pub fn shell(&self) -> (PathBuf, Vec<(OsString, OsString)>) {
        (self.launcher.program.clone(), self.launcher.env.to_vec())
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        let _ = self.actor.cast(Message::TerminalLeft);
    }
}

impl Session {
    pub async fn keep_active(&self) -> Result<ActivityGuard, Error> {
        self.ask(Message::AddTerminal).await
    }

    /// The directory in which the session's shells start.
    pub fn start_directory(&self) -> PathBuf {
        self.mounts().plan.as_ref().map_or(Path::new("/"), |plan| plan.workspace()).into()
    }

    /// Its user, home and limits. A session that was found on disk has none.
    pub fn sandbox_config(&self) -> Option<SandboxConfig> {
        self.mounts().plan.as_ref().map(|plan| plan.key.sandbox_config.clone())
    }

    pub(crate) fn restarts(&self) -> u64 {
        self.0.summary.borrow().restarts
    }

    /// Resolves once `restarts` has grown past `count`.
    pub(crate) async fn restarted_since(&self, count: u64) {
        if self.0.summary.clone().wait_for(|summary| summary.restarts > count).await.is_err() {
            std::future::pending().await
        }
    }

    /// Whether it can still be looked up.
    pub(crate) fn is_registered(&self) -> bool {
        self.0.shared.registry.contains(&self.id())
    }

    /// Resolves once nothing is retained of the session.
    pub(crate) async fn removed(&self) {
        let _ = self.0.summary.clone().wait_for(|_| false).await;
    }

    /// Resolves once the session has no sandbox.
    pub async fn ended(&self) {
        let _ = self.0.summary.clone().wait_for(|summary| summary.status != Status::Active).await;
    }
}
