//! How a session ends, and what becomes of its layers.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use execd_budget::RETAINED_SESSIONS;
use execd_bwrap::Sandbox;
use execd_layers::LayerError;
use execd_shell::{Ending, StopReason};
use futures_util::future::OptionFuture;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::live::EndingSandbox;
use super::message::Reply;
use super::{Session, Status};
use crate::error::Error;
use crate::metrics;
use crate::spec::SessionSpec;
use crate::store::{Manifest, SessionDirectory};

/// How long a delete waits for the processes and layers to go. After that, they go in the background.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(2);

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
    /// It is a sandbox whose entrypoint has ended, or did not start.
    Exited,
    Shutdown,
}

/// Why a session ends, and what is kept of it.
pub struct EndPlan {
    pub reason: String,
    /// The status in which it stays, and for how long. `None` if nothing is kept.
    pub retention: Option<(Status, Duration)>,
}

/// What becomes of an ended session's directory.
pub enum Disposal {
    /// It stays, with this manifest, which says for how long.
    Retain(Box<Manifest>),
    /// It is removed. The answer waits for all of that, unless the disk has this much room already.
    Discard { ample_bytes: u64 },
    /// It is left as it is, for the next start of the daemon.
    Leave,
}

impl Cause {
    /// Returns `None` if this cause changes nothing for a session in `status`.
    pub(super) fn plan(
        self,
        status: Status,
        spec: &SessionSpec,
        is_stored: bool,
        default_retention: Duration,
        sandbox: Option<&Sandbox>,
    ) -> Option<EndPlan> {
        let requested = spec.retain.filter(|retain| !retain.is_zero() && is_stored);
        // A session with no stored layer is created even when no more can be retained, so it is not kept then.
        let has_room = is_stored || RETAINED_SESSIONS.used() < RETAINED_SESSIONS.limit();
        let dead = Some((
            Status::Dead,
            if has_room { requested.unwrap_or(default_retention) } else { Duration::ZERO },
        ));
        let destroyed = requested.map(|kept_for| (Status::Destroyed, kept_for));
        let (reason, retention) = match (self, status) {
            (Self::Quota, Status::Active) => {
                (format!("its layers outgrew their cap of {} bytes", spec.layer_max_bytes), dead)
            }
            (Self::Crashed, Status::Active) => match sandbox.and_then(Sandbox::init_error) {
                Some(error) => (format!("its sandbox failed: {error}"), dead),
                None => ("its sandbox was killed".into(), dead),
            },
            (Self::Panicked, Status::Active) => ("its work met an internal error".into(), dead),
            (Self::RemountFailed, Status::Active) => {
                ("its workspace could not be mounted again".into(), dead)
            }
            (Self::Exited, Status::Active) => ("its entrypoint has ended, or did not start".into(), dead),
            (Self::Quota | Self::Exited | Self::Crashed | Self::Panicked | Self::RemountFailed, _) => {
                return None;
            }
            (Self::Deleted, _) => ("it was deleted".into(), destroyed),
            (Self::Expired, Status::Active) => ("it was idle".into(), destroyed),
            (Self::Expired, _) => ("its retention is over".into(), None),
            (Self::Purged, _) => ("it was deleted".into(), None),
            (Self::Shutdown, _) => ("the daemon is shutting down".into(), None),
        };
        Some(EndPlan { reason, retention })
    }

    /// For a session that is not retained.
    pub(super) fn disposal(self, spec: &SessionSpec) -> Disposal {
        match self {
            Self::Shutdown => Disposal::Leave,
            Self::Purged => Disposal::Discard { ample_bytes: u64::MAX },
            _ => Disposal::Discard { ample_bytes: spec.layer_max_bytes },
        }
    }

    /// How the runs in progress end.
    pub(super) fn run_ending(self) -> Ending {
        if self == Self::Quota { Ending::Stopped(StopReason::Quota) } else { Ending::Terminated }
    }

    /// What the transfers in progress are told.
    pub(super) fn cancel_reason(self) -> &'static str {
        if self == Self::Shutdown { "the daemon is shutting down" } else { "the session was deleted" }
    }

    /// The `reason` in the metric of ended sessions.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Deleted | Self::Purged => "deleted",
            Self::Expired => "idle",
            Self::Quota => "quota",
            Self::Exited => "exited",
            Self::Crashed | Self::Panicked | Self::RemountFailed => "crashed",
            Self::Shutdown => "shutdown",
        }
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
            // The actor ends the sandbox before it publishes the end. Its next answer comes after both.
            let _ = self.use_checkpoints(|_| Ok(())).await;
            if !is_active() {
                return Err(self.has_ended());
            }
        }
        result
    }
}

/// Disposes of an ended session's sandbox and directory. It answers `reply` once the processes have ended and
/// the directory is as `disposal` says, or after `TEARDOWN_TIMEOUT`. The rest of the teardown follows that.
pub fn tear_down(
    mut sandbox: Option<EndingSandbox>,
    mut directory: Option<Arc<SessionDirectory>>,
    disposal: Disposal,
    reply: Reply<()>,
) {
    let removed = directory
        .as_ref()
        .filter(|_| matches!(disposal, Disposal::Discard { .. }))
        .map(|directory| directory.discard());
    let awaited = async move {
        let forgotten = match (directory.clone(), &disposal) {
            (Some(directory), &Disposal::Discard { ample_bytes }) => {
                Some(spawn_blocking(move || directory.forget(ample_bytes)))
            }
            _ => None,
        };
        OptionFuture::from(sandbox.as_mut().map(EndingSandbox::processes_ended)).await;
        if let (Some(directory), Disposal::Retain(manifest)) = (directory.clone(), disposal)
            && let Ok(Err(error)) = spawn_blocking(move || directory.record_again(&manifest)).await
        {
            tracing::warn!(%error, "the retention will start again at the next restart");
        }
        // A commit that is in progress holds the directory, and still writes to the workspace.
        let is_in_use = || directory.as_ref().is_some_and(|directory| Arc::strong_count(directory) > 1);
        if let Some((forgotten, removed)) = forgotten.zip(removed)
            && (!forgotten.await.unwrap_or(false) || is_in_use())
        {
            release(sandbox.take(), directory.take()).await;
            removed.await;
        }
        (sandbox, directory)
    };
    tokio::spawn(async move {
        let mut awaited = pin!(awaited);
        let in_time = timeout(TEARDOWN_TIMEOUT, &mut awaited).await;
        let _ = reply.send(Ok(()));
        let (sandbox, directory) = match in_time {
            Ok(rest) => rest,
            Err(_) => awaited.await,
        };
        release(sandbox, directory).await;
    });
}

/// The removal of a directory begins when its last reference is dropped, which must follow the unmount.
async fn release(sandbox: Option<EndingSandbox>, directory: Option<Arc<SessionDirectory>>) {
    OptionFuture::from(sandbox.map(EndingSandbox::gone)).await;
    drop(directory);
}
