//! Tells a session's transfers to give up, and why.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct Cancel {
    token: CancellationToken,
    reason: Arc<OnceLock<&'static str>>,
}

impl Cancel {
    pub fn token(&self) -> &CancellationToken {
        &self.token
    }

    /// This is set before the token is cancelled.
    pub fn reason(&self) -> Option<&'static str> {
        self.reason.get().copied()
    }

    /// Cancels the work that has a clone. Clones that are made from now on are not cancelled.
    pub(super) fn cancel_and_reset(&mut self, reason: &'static str) {
        let old = std::mem::take(self);
        let _ = old.reason.set(reason);
        old.token.cancel();
    }
}
