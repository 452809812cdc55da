//! Creates a session, runs code in it and deletes it.

use std::sync::Arc;

use execd_shell::{Outcome, Output, OutputEvent};
use uuid::Uuid;

use super::Sessions;
use crate::error::Error;
use crate::session::{Run, RunRequest, Session};
use crate::spec::SessionSpec;

/// The output of a run that has a session of its own. Dropping it stops the run and deletes the session.
pub struct OneShot {
    output: Output,
    /// Held back until the session has ended.
    outcome: Option<Outcome>,
    session: DeleteOnDrop,
}

struct DeleteOnDrop(Session);

impl Drop for DeleteOnDrop {
    fn drop(&mut self) {
        self.0.discard();
    }
}

impl Sessions {
    /// A failure leaves no session, and neither does dropping the future.
    pub async fn run_once(
        self: &Arc<Self>,
        spec: SessionSpec,
        request: RunRequest,
    ) -> Result<(Arc<Run>, OneShot), Error> {
        let session = DeleteOnDrop(self.create(spec).await?);
        let (run, output) = session.0.run(request).await?;
        Ok((run, OneShot { output, outcome: None, session }))
    }
}

impl OneShot {
    pub fn session_id(&self) -> Uuid {
        self.session.0.id()
    }

    /// As `Output::next`, but `Finished` comes only after the session has ended. This is cancel safe.
    pub async fn next(&mut self) -> Option<OutputEvent> {
        if self.outcome.is_none() {
            match self.output.next().await? {
                OutputEvent::Finished(outcome) => self.outcome = Some(outcome),
                event => return Some(event),
            }
            self.session.0.discard();
        }
        self.session.0.ended().await;
        self.outcome.take().map(OutputEvent::Finished)
    }
}
