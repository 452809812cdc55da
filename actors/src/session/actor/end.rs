//! What the actor does to its state when the session ends.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::State;
use crate::error::Error;
use crate::metrics;
use crate::session::Status;
use crate::session::checkpoints::Checkpoints;
use crate::session::ending::{self, Cause, Disposal, EndPlan};
use crate::session::message::Reply;

impl State {
    pub(super) fn mark_ended(&mut self, status: Status, reason: &str, kept_for: Duration) {
        if status == Status::Dead {
            tracing::warn!(id = %self.id, cause = reason, "session died");
        } else {
            tracing::debug!(id = %self.id, cause = reason, "session ended");
        }
        self.summary.status = status;
        self.summary.ended_by = Some(reason.into());
        self.summary.activity += 1;
        self.clock = Instant::now() + kept_for;
    }

    /// Returns true if nothing is left of the session, so that its actor should stop.
    pub(super) fn end(&mut self, cause: Cause, reply: Reply<()>) -> bool {
        let old_status = self.summary.status;
        if cause == Cause::Deleted && old_status == Status::Destroyed {
            let message =
                format!("session {} is deleted already; `?purge=true` removes its retained layers", self.id);
            let _ = reply.send(Err(Error::NotFound(message)));
            return false;
        }
        if cause == Cause::Expired && self.summary.expires.is_none_or(|at| at > Instant::now()) {
            return false;
        }
        let Some(EndPlan { reason, retention }) = cause.plan(
            old_status,
            &self.manifest.spec,
            self.directory.is_some(),
            self.shared.settings.get().retain.0,
            self.live.as_ref().map(|live| &**live.sandbox()),
        ) else {
            return false;
        };
        let is_retained = retention.is_some();
        let (status, kept_for) = retention.unwrap_or((Status::Destroyed, Duration::ZERO));

        if old_status == Status::Active {
            metrics::count_session_kill(cause.label());
        }
        // Before the sandbox is killed, so that its runs know why.
        self.stop_runs(&cause.run_ending());
        let sandbox = self.live.take().map(|live| live.end(cause));
        self.mark_ended(status, &reason, kept_for);
        // A dead session still serves diffs, and keeps its checkpoints so that its work can go on in a fork.
        if status == Status::Destroyed {
            self.cancel.cancel_and_reset(cause.cancel_reason());
        }
        if is_retained {
            for layer in Arc::make_mut(&mut self.summary.mounts).layers.iter_mut().flatten() {
                *layer = layer.unmounted();
            }
        } else {
            self.shared.registry.remove(&self.id);
            // Handles on the session may outlive it, and must not keep its lower layers.
            self.summary.mounts = Arc::default();
        }
        if status == Status::Destroyed {
            self.checkpoints = Checkpoints::default();
        }
        self.note_layer_change();
        self.publish();

        if is_retained {
            self.shared.registry.retain(self.id, self.clock);
            let mut manifest = self.manifest.clone();
            manifest.retained_until = Some(SystemTime::now() + kept_for);
            ending::tear_down(sandbox, self.directory.clone(), Disposal::Retain(Box::new(manifest)), reply);
        } else {
            ending::tear_down(sandbox, self.directory.take(), cause.disposal(&self.manifest.spec), reply);
        }
        !is_retained
    }
}
