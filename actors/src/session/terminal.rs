//! What a session offers to a terminal. Like a background run, a terminal's shell keeps the session
//! working and holds no admission.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_shell::Launcher;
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

    /// The program and the environment of the session's shells.
    pub(crate) fn shell(&self) -> (PathBuf, Vec<(OsString, OsString)>) {
        (self.launcher.program.clone(), self.launcher.env.clone())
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
    pub(crate) fn start_directory(&self) -> PathBuf {
        self.mounts().plan.as_ref().map_or(Path::new("/"), |plan| plan.workspace()).into()
    }

    /// Resolves once the session has no sandbox.
    pub async fn ended(&self) {
        let _ = self.0.summary.clone().wait_for(|summary| summary.status != Status::Active).await;
    }
}
