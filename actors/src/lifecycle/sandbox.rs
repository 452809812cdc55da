//! One sandbox: its state, and what a client can change about it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use execd_api::Time;
use execd_api::lifecycle::{self as api, Metadata, MetadataPatch, SandboxState, SandboxStatus};
use execd_conf::LineEndings;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::load::CpuSample;
use super::record::{Record, check_map};
use super::services::Services;
use super::volumes::Claim;
use crate::code::Interpreter;
use crate::error::Error;
use crate::hooks::Hooks;
use crate::scope::Scope;
use crate::session::{Session, Status};

/// The `reason` of a sandbox whose image, `preStart` hook or entrypoint did not let it start.
pub const START_FAILED: &str = "start_failed";
/// How long a pause waits for the entrypoint to start.
const START_WAIT: Duration = Duration::from_secs(10);

/// What a sandbox shares with its forks, and loses at a restart of the daemon.
#[derive(Default)]
pub struct Startup {
    pub hooks: Hooks,
    pub line_endings: Option<LineEndings>,
    /// Names the limits that it has asked for and does not get.
    pub warning: Option<String>,
    pub _claims: Vec<Arc<Claim>>,
}

pub struct ManagedSandbox {
    pub id: Uuid,
    pub(super) services: Arc<Services>,
    pub(super) startup: Arc<Startup>,
    pub(super) deadline: watch::Sender<Option<SystemTime>>,
    /// Asks its task to delete it.
    pub(super) deleted: CancellationToken,
    /// Cancelled once that is done.
    pub(super) gone: CancellationToken,
    pub(super) cpu_sample: Mutex<Option<CpuSample>>,
    /// The count of the session's restarts for which the `preStart` hook is over and the entrypoint has started.
    pub(super) started_for: watch::Sender<Option<u64>>,
    token: String,
    requested_at: SystemTime,
    record: Mutex<Record>,
    /// Empty while its image is pulled.
    scope: OnceLock<Scope>,
    status: watch::Sender<SandboxStatus>,
    /// Held for a pause, a resume or a write of the record.
    changing: tokio::sync::Mutex<()>,
    /// With the count of the session's restarts at which it was made.
    interpreter: Mutex<Option<(u64, Arc<Interpreter>)>>,
}

impl ManagedSandbox {
    pub(super) fn new(
        services: Arc<Services>,
        id: Uuid,
        record: Record,
        startup: Arc<Startup>,
        state: SandboxState,
    ) -> Self {
        let now = SystemTime::now();
        let status = SandboxStatus {
            state,
            reason: None,
            message: startup.warning.clone(),
            last_transition_at: Time(now),
        };
        Self {
            id,
            services,
            startup,
            deadline: watch::Sender::default(),
            deleted: CancellationToken::new(),
            gone: CancellationToken::new(),
            cpu_sample: Mutex::default(),
            started_for: watch::Sender::default(),
            token: Uuid::new_v4().simple().to_string(),
            requested_at: now,
            record: Mutex::new(record),
            scope: OnceLock::new(),
            status: watch::Sender::new(status),
            changing: tokio::sync::Mutex::default(),
            interpreter: Mutex::default(),
        }
    }

    pub(super) fn attach(&self, session: Session) {
        let _ = self.scope.set(Scope::of(session));
    }

    /// Its scope in any state, once it has a session.
    pub(super) fn attached(&self) -> Option<&Scope> {
        self.scope.get()
    }

    pub(super) fn session(&self) -> Option<&Session> {
        self.attached()?.session()
    }

    /// Fails while its image is pulled.
    pub fn created_session(&self) -> Result<Session, Error> {
        self.session().cloned().ok_or_else(|| Error::Busy("the sandbox's image has not arrived".into()))
    }

    /// False as soon as it is deleted, by either API, or its deadline has passed.
    pub(super) fn exists(&self) -> bool {
        !self.deleted.is_cancelled()
            && self.deadline().is_none_or(|deadline| deadline > SystemTime::now())
            && self.session().is_none_or(Session::is_registered)
    }

    /// It opens this sandbox's endpoints, and nothing else.
    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn line_endings(&self) -> Option<LineEndings> {
        self.startup.line_endings
    }

    pub(super) fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub(super) fn deadline(&self) -> Option<SystemTime> {
        *self.deadline.borrow()
    }

    pub(super) fn created_at(&self) -> SystemTime {
        self.session().map_or(self.requested_at, |session| session.created_at().min(self.requested_at))
    }

    pub fn has_metadata(&self, wanted: &[(String, String)]) -> bool {
        let record = self.record.lock();
        wanted.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
    }

    pub fn describe(&self) -> api::Sandbox {
        let Record { image, snapshot_id, platform, entrypoint, metadata, extensions } = self.record();
        api::Sandbox {
            id: self.id,
            image: image.map(|uri| api::SandboxImage { uri }),
            snapshot_id,
            platform,
            status: self.status(),
            metadata,
            extensions,
            entrypoint,
            expires_at: self.deadline().map(Time),
            created_at: Time(self.created_at()),
        }
    }

    pub fn status(&self) -> SandboxStatus {
        // The session may have ended before the sandbox's task has heard of it.
        if let Some(summary) = self.session().map(Session::summary).filter(|now| now.status != Status::Active)
        {
            let state =
                if summary.status == Status::Dead { SandboxState::Failed } else { SandboxState::Terminated };
            self.finish(state, "session_ended", summary.ended_by.as_deref().unwrap_or_default().into());
        }
        let mut status = self.status.borrow().clone();
        if status.state == SandboxState::Running && self.startup.hooks.has_pre_start() && !self.has_started()
        {
            status.state = SandboxState::Pending;
        }
        status
    }

    /// False from a fork, a rollback or a reset until its processes have started again.
    fn has_started(&self) -> bool {
        *self.started_for.borrow() == self.session().map(Session::restarts)
    }

    /// A pause would keep the entrypoint from starting, and so end the sandbox.
    async fn pause_once_started(&self, session: &Session) -> Result<(), Error> {
        let mut started_for = self.started_for.subscribe();
        let started = started_for.wait_for(|count| *count == Some(session.restarts()));
        if timeout(START_WAIT, started).await.is_ok() {
            session.pause().await?;
            if self.has_started() {
                return Ok(());
            }
            session.resume().await?;
        }
        Err(Error::Busy("the sandbox is starting".into()))
    }

    pub(super) async fn started(&self) {
        let _ = self.status.subscribe().wait_for(|status| status.state != SandboxState::Pending).await;
    }

    /// Does nothing unless the state is `from`.
    pub(super) fn transition(&self, from: SandboxState, to: SandboxState) {
        self.status.send_if_modified(|status| {
            let applies = status.state == from;
            if applies {
                status.state = to;
                status.last_transition_at = Time(SystemTime::now());
            }
            applies
        });
    }

    /// Moves to a last `state`. Only the first call counts.
    pub(super) fn finish(&self, state: SandboxState, reason: &str, message: String) {
        self.status.send_if_modified(|status| {
            let applies = !matches!(status.state, SandboxState::Terminated | SandboxState::Failed);
            if applies {
                let last_transition_at = Time(SystemTime::now());
                *status = SandboxStatus {
                    state,
                    reason: Some(reason.into()),
                    message: Some(message),
                    last_transition_at,
                };
            }
            applies
        });
    }

    /// Its session, if the state is `wanted`.
    fn require(&self, wanted: SandboxState) -> Result<(&Scope, &Session), Error> {
        let status = self.status();
        match (status.state, self.attached().zip(self.session())) {
            (state, Some(found)) if state == wanted => Ok(found),
            (SandboxState::Terminated | SandboxState::Failed, _) => {
                Err(Error::Ended(status.message.unwrap_or_default()))
            }
            (state, _) => Err(Error::Busy(format!("the sandbox is {state:?}, not {wanted:?}"))),
        }
    }

    /// Why it did not start, if it did not.
    pub fn start_failure(&self) -> Option<String> {
        let status = self.status();
        status.message.filter(|_| status.reason.as_deref() == Some(START_FAILED))
    }

    /// Where its endpoints work. It must be running.
    pub fn scope(&self) -> Result<Scope, Error> {
        self.require(SandboxState::Running).map(|(scope, _)| scope.clone())
    }

    /// A rollback or a reset ends its Jupyter server, and so its contexts.
    pub async fn interpreter(&self) -> Result<Arc<Interpreter>, Error> {
        let (scope, session) = self.require(SandboxState::Running)?;
        let _admission = session.share().await?;
        let activity = session.keep_active().await?;
        let restarts = session.restarts();
        let mut kept = self.interpreter.lock();
        if let Some((_, stale)) = kept.take_if(|(made_at, _)| *made_at != restarts) {
            stale.forget_all();
        }
        let Services { settings, supervisor, .. } = &*self.services;
        let make = || Interpreter::in_sandbox(settings.clone(), supervisor.clone(), scope.clone(), &activity);
        Ok(kept.get_or_insert_with(|| (restarts, Arc::new(make()))).1.clone())
    }

    pub(super) fn drop_interpreter(&self) {
        if let Some((_, interpreter)) = self.interpreter.lock().take() {
            interpreter.forget_all();
        }
    }

    pub async fn set_paused(self: Arc<Self>, paused: bool) -> Result<(), Error> {
        use SandboxState::{Paused, Running};
        let (from, to) = if paused { (Running, Paused) } else { (Paused, Running) };
        // In a task, so that a client who leaves cannot leave the state untrue.
        let change = async move {
            let _changing = self.changing.lock().await;
            let (_, session) = self.require(from)?;
            if paused {
                self.pause_once_started(session).await?
            } else {
                session.resume().await?
            }
            self.transition(from, to);
            Ok(())
        };
        tokio::spawn(change).await?
    }

    pub fn renew(&self, deadline: SystemTime) -> Result<(), Error> {
        if deadline <= SystemTime::now() {
            return Err(Error::Invalid("expiresAt must lie in the future".into()));
        }
        self.deadline.send_replace(Some(deadline));
        Ok(())
    }

    pub async fn patch_metadata(self: Arc<Self>, patch: MetadataPatch) -> Result<(), Error> {
        let apply = |metadata: &mut Metadata| {
            for (key, value) in patch {
                match value {
                    Some(value) => metadata.insert(key, value),
                    None => metadata.remove(&key),
                };
            }
            check_map("metadata", metadata).map_err(Error::Invalid)
        };
        self.update_record(apply).await
    }

    /// Writes the record after `change`. If either fails, the sandbox stays as it was.
    pub(super) async fn update_record(
        self: Arc<Self>,
        change: impl FnOnce(&mut Metadata) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let update = move || {
            let _changing = self.changing.blocking_lock();
            let mut record = self.record();
            change(&mut record.metadata)?;
            record.write(&self.services, self.id)?;
            *self.record.lock() = record;
            Ok(())
        };
        spawn_blocking(update).await?
    }

    /// Ends its processes and removes its files.
    pub async fn delete(&self) {
        self.deleted.cancel();
        self.gone.cancelled().await;
    }
}
