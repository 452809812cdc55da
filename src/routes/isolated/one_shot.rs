//! Create, run and delete, in one request.

use std::sync::Arc;

use execd_actors::Session;
use execd_shell::{Outcome, Output, OutputEvent};
use serde::Deserialize;
use serde_json::json;

use super::{create, runs};
use crate::App;
use crate::http::events::{Frames, OutputEncoder, Source, continue_output};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError};

#[derive(Deserialize)]
#[serde(expecting = "an object with `code` and `session`")]
struct Fields {
    session: create::Fields,
    #[serde(flatten)]
    run: runs::Fields,
}

/// Deletes its session when dropped.
struct DeleteOnDrop(Session);

impl Drop for DeleteOnDrop {
    fn drop(&mut self) {
        self.0.discard();
    }
}

/// A run's output, whose last event waits until the session has ended.
struct LastRun {
    output: Output,
    outcome: Option<Outcome>,
    session: DeleteOnDrop,
}

impl Source for LastRun {
    async fn next(&mut self) -> Option<OutputEvent> {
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

pub async fn run(query: Query, body: Body, app: Arc<App>) -> Answer {
    let (Fields { session, run: fields }, frames) = (body.json()?, Frames::for_query(&query)?);
    if fields.is_background() {
        return Err(ApiError::invalid("a background run needs a session that outlives the request"));
    }
    let mut encoder = OutputEncoder::new(frames, fields.encoding(), app.settings.get().line_endings);
    let (request, spec) = (fields.into_request()?, create::session_spec(session, &app)?);
    let session = DeleteOnDrop(app.sessions.create(spec).await?);
    let ((run, output), id) = (session.0.run(request).await?, session.0.id());
    encoder.frames.event("init", json!({ "text": run.id, "session_id": id }));
    let last_run = LastRun { output, outcome: None, session };
    Ok(continue_output(last_run, encoder, move |frames, outcome| runs::last_event(frames, &run, &outcome)))
}
