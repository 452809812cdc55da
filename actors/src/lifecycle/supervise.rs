//! The task of one sandbox. It starts the hooks and the entrypoint, and deletes the sandbox in the end.

use std::future::pending;
use std::sync::Arc;
use std::time::SystemTime;

use execd_api::images::ImageRequest;
use execd_api::lifecycle::SandboxState;
use execd_budget::{RETAINED_SESSIONS, Reservation};
use execd_shell::Ending;
use tokio::time::sleep;
use uuid::Uuid;

use super::sandbox::{ManagedSandbox, START_FAILED};
use crate::command::{Command, CommandRequest};
use crate::error::Error;
use crate::hooks::Runner;
use crate::registry::Registry;
use crate::scope::Scope;
use crate::session::{Cause, Session, Status};
use crate::spec::SessionSpec;

/// Where a sandbox's session comes from.
pub enum Source {
    New(Session),
    Fork(Session),
    /// An earlier daemon left it.
    Retained(Session),
    /// It is created once its image has arrived. Until then `slot` counts it as a session.
    Pulling {
        id: Uuid,
        image: ImageRequest,
        spec: Box<SessionSpec>,
        slot: Reservation,
    },
}

impl Source {
    pub fn id(&self) -> Uuid {
        match self {
            Self::New(session) | Self::Fork(session) | Self::Retained(session) => session.id(),
            Self::Pulling { id, .. } => *id,
        }
    }

    pub fn session(&self) -> Option<&Session> {
        match self {
            Self::New(session) | Self::Fork(session) | Self::Retained(session) => Some(session),
            Self::Pulling { .. } => None,
        }
    }
}

pub async fn supervise(
    sandbox: Arc<ManagedSandbox>,
    source: Source,
    registry: Arc<Registry<Arc<ManagedSandbox>>>,
) {
    let _gone = sandbox.gone.clone().drop_guard();
    tokio::select! {
        biased;
        () = sandbox.deleted.cancelled() => {}
        () = expiry(&sandbox) => {}
        () = until_removed(&sandbox, source) => {}
    }
    sandbox.deleted.cancel();
    registry.remove(&sandbox.id);
    sandbox.drop_interpreter();
    if let Some(session) = sandbox.session() {
        // Only a purge removes a session that is retained.
        let _ = session.delete(session.summary().status == Status::Destroyed).await;
        sandbox.services.commands.forget(sandbox.id);
    }
}

async fn expiry(sandbox: &ManagedSandbox) {
    let mut deadline = sandbox.deadline.subscribe();
    loop {
        let left = deadline.borrow_and_update().map(|at| at.duration_since(SystemTime::now()));
        match left {
            Some(Err(_)) => return,
            Some(Ok(left)) => drop(tokio::time::timeout(left, deadline.changed()).await),
            None => drop(deadline.changed().await),
        }
    }
}

async fn until_removed(sandbox: &Arc<ManagedSandbox>, source: Source) {
    let is_recorded = matches!(source, Source::Retained(_));
    if let Err(error) = Box::pin(create_after_pull(sandbox, source)).await {
        tracing::warn!(id = %sandbox.id, %error, "a sandbox did not start");
        sandbox.finish(SandboxState::Failed, START_FAILED, error.to_string());
        let _retained = RETAINED_SESSIONS.charge(1);
        return sleep(sandbox.services.settings.get().retain.0).await;
    }
    let Some((scope, session)) = sandbox.attached().zip(sandbox.session()) else { return };
    if !is_recorded {
        let record = async {
            if let Err(error) = sandbox.clone().update_record(|_| Ok(())).await {
                tracing::warn!(id = %sandbox.id, %error, "after a restart, a sandbox will be listed only as a session");
            }
        };
        let run = async {
            tokio::select! {
                biased;
                () = session.ended() => {}
                () = Box::pin(run_processes(sandbox, scope, session)) => {}
            }
        };
        tokio::join!(record, run);
    }
    // This notes the time of the end.
    sandbox.status();
    sandbox.drop_interpreter();
    session.removed().await;
}

async fn create_after_pull(sandbox: &ManagedSandbox, source: Source) -> Result<(), Error> {
    let Source::Pulling { id, image, spec, slot } = source else { return Ok(()) };
    let sessions = &sandbox.services.sessions;
    let _pinned = sessions.images().ensure(image.uri(), image.auth()).await?;
    drop(slot);
    sandbox.attach(sessions.create_as(Some(id), *spec).await?);
    Ok(())
}

/// Runs the hooks and the entrypoint, and again after each rollback or reset. When they are over, it
/// ends the session.
async fn run_processes(sandbox: &ManagedSandbox, scope: &Scope, session: &Session) {
    let (state, reason, message) = loop {
        let restarts = session.restarts();
        let mut entrypoint = None;
        let end = tokio::select! {
            end = run_once(sandbox, scope, restarts, &mut entrypoint) => Some(end),
            () = session.restarted_since(restarts) => None,
        };
        // This waits behind a rollback that may have killed the processes.
        drop(session.share().await);
        if let Some(end) = end.filter(|_| session.restarts() == restarts) {
            break end;
        }
        if let Some(entrypoint) = entrypoint {
            // It has survived if the rollback failed.
            entrypoint.interrupt().await;
        }
    };
    if session.summary().status == Status::Active {
        sandbox.finish(state, reason, message);
        let _ = session.end(Cause::Exited).await;
    }
}

/// Returns the sandbox's last state, with its reason and its message.
async fn run_once(
    sandbox: &ManagedSandbox,
    scope: &Scope,
    restarts: u64,
    entrypoint: &mut Option<Arc<Command>>,
) -> (SandboxState, &'static str, String) {
    let runner = Runner::Sandbox(sandbox.services.commands.clone(), scope.clone());
    *entrypoint = match start(sandbox, scope, &runner).await {
        Ok(started) => started,
        Err(error) => return (SandboxState::Failed, START_FAILED, error.to_string()),
    };
    sandbox.started_for.send_replace(Some(restarts));
    sandbox.transition(SandboxState::Pending, SandboxState::Running);
    let exit = async {
        let Some(command) = entrypoint else { return pending().await };
        let failure = command.failure().await;
        if command.outcome().is_some_and(|outcome| outcome.ending == Ending::Terminated) {
            // The session is ending or restarting, for a reason of its own.
            return pending().await;
        }
        match failure {
            None => {
                (SandboxState::Terminated, "entrypoint_exited", "the entrypoint exited with status 0".into())
            }
            Some(cause) => (SandboxState::Failed, "entrypoint_failed", format!("the entrypoint {cause}")),
        }
    };
    tokio::select! {
        end = exit => end,
        never = sandbox.startup.hooks.run_periodic(&runner) => match never {},
    }
}

async fn start(
    sandbox: &ManagedSandbox,
    scope: &Scope,
    runner: &Runner,
) -> Result<Option<Arc<Command>>, Error> {
    let commands = &sandbox.services.commands;
    sandbox.startup.hooks.run_pre_start(runner).await?;
    let Some(argv) = sandbox.record().program().map(Vec::from) else { return Ok(None) };
    let (command, _) =
        commands.run(scope, CommandRequest { background: true, ..CommandRequest::argv(argv) }).await?;
    match &command.start_failure {
        Some(cause) => Err(Error::Invalid(format!("the entrypoint did not start: {cause}"))),
        None => Ok(Some(command)),
    }
}
