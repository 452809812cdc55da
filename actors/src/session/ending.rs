//! How a session ends, and what becomes of its layers.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use execd_budget::RETAINED_SESSIONS;
use execd_layers::LayerError;
use execd_shell::{Ending, StopReason};
use ractor::ActorRef;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::actor::{Message, Reply, State};
use super::checkpoints::Checkpoints;
use super::{Session, Status};
use crate::error::Error;
use crate::metrics;

/// How long a delete waits for the processes and layers to go. After that they go unwatched.
const TEARDOWN_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Deleted,
    /// Deleted without retention.
    Purged,
    /// The idle timeout or the retention has passed.
    Expired,
    Quota,
    Crashed,
    /// A task that had its shell or its layers panicked.
    Panicked,
    /// A remount failed part of the way, so it is not known which layers the sandbox writes to.
    RemountFailed,
    Shutdown,
}

impl Cause {
    fn label(self) -> &'static str {
        match self {
            Self::Deleted | Self::Purged => "deleted",
            Self::Expired => "idle",
            Self::Quota => "quota",
            Self::Crashed | Self::Panicked | Self::RemountFailed => "crashed",
            Self::Shutdown => "shutdown",
        }
    }
}

/// For a `Drop`. A task that panics may leave processes paused or unwatched, so its session must end.
pub fn end_if_panicking(actor: &ActorRef<Message>) {
    if std::thread::panicking() {
        drop(actor.cast(Message::End(Cause::Panicked, oneshot::channel().0.into())));
    }
}

impl Session {
    /// Runs `work` as `metrics::spawn_timed` does. Work loses its sandbox when the session ends, so
    /// an I/O error after that is reported as the session's end.
    pub(crate) async fn run_operation<T: Send + 'static>(
        &self,
        operation: &'static str,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let is_active = || self.0.summary.borrow().status == Status::Active;
        let was_active = is_active();
        let result = metrics::spawn_timed(operation, work).await;
        if was_active && matches!(result, Err(Error::Io(_) | Error::Layer(LayerError::Io(_)))) {
            // The actor kills the sandbox before it publishes the end. Its next answer comes after both.
            let _ = self.use_checkpoints(|_| Ok(())).await;
            if !is_active() {
                return Err(self.has_ended());
            }
        }
        result
    }
}

impl State {
    pub fn mark_ended(&mut self, status: Status, cause: &str, kept_for: Duration) {
        if status == Status::Dead {
            tracing::warn!(id = %self.id, cause, "session died");
        } else {
            tracing::debug!(id = %self.id, cause, "session ended");
        }
        self.summary.status = status;
        self.summary.ended_by = Some(cause.into());
        self.summary.activity += 1;
        self.clock = Instant::now() + kept_for;
    }

    /// Returns true if nothing is left of the session, so that its actor should stop.
    pub fn end(&mut self, cause: Cause, reply: Reply<()>) -> bool {
        let (spec, status) = (self.manifest.spec.clone(), self.summary.status);
        let retention = spec.retain.filter(|retain| !retain.is_zero() && self.directory.is_some());
        // A session with no stored layer is created even when no more can be retained, so it is not kept then.
        let may_linger = self.directory.is_some() || RETAINED_SESSIONS.used() < RETAINED_SESSIONS.limit();
        let lingering = if may_linger {
            retention.unwrap_or(self.shared.settings.get().retain.0)
        } else {
            Duration::ZERO
        };
        // The status to stay around in, if any, and for how long.
        let (why, afterlife) = match (cause, status) {
            (Cause::Deleted, Status::Destroyed) => {
                let message = format!(
                    "session {} is deleted already; `?purge=true` removes its retained layers",
                    self.id
                );
                drop(reply.send(Err(Error::NotFound(message))));
                return false;
            }
            (Cause::Expired, _) if self.summary.expires.is_none_or(|at| at > Instant::now()) => return false,
            (Cause::Quota, Status::Active) => (
                format!("its layers outgrew their cap of {} bytes", spec.layer_max_bytes),
                Some((Status::Dead, lingering)),
            ),
            (Cause::Crashed, Status::Active) => {
                let error = self.live.as_ref().and_then(|live| live.launcher.sandbox.init_error());
                let why = error
                    .map_or("its sandbox was killed".into(), |error| format!("its sandbox failed: {error}"));
                (why, Some((Status::Dead, lingering)))
            }
            (Cause::Panicked, Status::Active) => {
                ("its work met an internal error".into(), Some((Status::Dead, lingering)))
            }
            (Cause::RemountFailed, Status::Active) => {
                ("its workspace could not be mounted again".into(), Some((Status::Dead, lingering)))
            }
            (Cause::Quota | Cause::Crashed | Cause::Panicked | Cause::RemountFailed, _) => return false,
            (Cause::Deleted, _) => ("it was deleted".into(), retention.map(|kept| (Status::Destroyed, kept))),
            (Cause::Expired, Status::Active) => {
                ("it was idle".into(), retention.map(|kept| (Status::Destroyed, kept)))
            }
            (Cause::Expired, _) => ("its retention is over".into(), None),
            (Cause::Purged, _) => ("it was deleted".into(), None),
            (Cause::Shutdown, _) => ("the daemon is shutting down".into(), None),
        };

        if status == Status::Active {
            metrics::count_session_kill(cause.label());
        }
        let ending =
            if cause == Cause::Quota { Ending::Stopped(StopReason::Quota) } else { Ending::Terminated };
        self.running.iter().for_each(|run| run.demand(ending.clone()));
        let gone = self.live.take().map(|live| live.launcher.sandbox.gone());
        let (status, kept_for) = afterlife.unwrap_or((Status::Destroyed, Duration::ZERO));
        self.mark_ended(status, &why, kept_for);
        if status == Status::Destroyed {
            std::mem::take(&mut self.deleted).cancel();
        }
        if afterlife.is_none() {
            self.shared.registry.remove(&self.id);
            // Handles on the session may outlive it, and must not keep its frozen layers.
            self.summary.footing = Arc::default();
        } else {
            for layer in Arc::make_mut(&mut self.summary.footing).layers.iter_mut().flatten() {
                *layer = layer.unmounted();
            }
        }
        // A dead session keeps them, so that its work can go on in a fork.
        if status == Status::Destroyed {
            self.checkpoints = Checkpoints::default();
        }
        self.weigh_frozen();
        self.publish();
        if afterlife.is_some() {
            self.shared.registry.retain(self.id, self.clock);
        }

        let mut manifest = self.manifest.clone();
        manifest.retained_until = Some(SystemTime::now() + kept_for);
        let directory = if afterlife.is_some() { self.directory.clone() } else { self.directory.take() };
        let removed =
            directory.as_ref().filter(|_| afterlife.is_none() && cause != Cause::Shutdown).map(|directory| {
                directory.discard(if cause == Cause::Purged { u64::MAX } else { spec.layer_max_bytes })
            });
        let teardown = tokio::spawn(async move {
            if let Some(gone) = gone {
                gone.await;
            }
            if let Some(directory) = directory.filter(|_| afterlife.is_some())
                && let Ok(Err(error)) = spawn_blocking(move || directory.record_again(&manifest)).await
            {
                tracing::warn!(%error, "the retention will start again at the next restart");
            }
            if let Some(removed) = removed {
                removed.await;
            }
        });
        tokio::spawn(async move {
            drop(timeout(TEARDOWN_PATIENCE, teardown).await);
            drop(reply.send(Ok(())));
        });
        afterlife.is_none()
    }
}
