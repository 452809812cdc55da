//! Create, run and delete, in one request.

use execd_actors::OneShot;
use execd_api::Event;
use execd_api::isolated::RunOnceRequest;
use execd_shell::OutputEvent;

use super::runs::run_request;
use crate::http::events::{Frames, OutputSource, output_stream};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError};
use crate::routes::Scoped;
use crate::routes::outcome::run_event;

impl OutputSource for OneShot {
    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync {
        self.next()
    }
}

pub async fn run(query: Query, body: Body, app: Scoped) -> Answer {
    let RunOnceRequest { session, run: request } = body.json()?;
    let frames = Frames::for_query(&query)?;
    if request.is_background() {
        return Err(ApiError::invalid("a background run needs a session that outlives the request"));
    }
    let encoder = app.encoder(frames, request.encoding)?;
    let request = run_request(request)?;
    let spec = app.sessions.spec_for(session)?;
    let (run, output) = app.sessions.run_once(spec, request).await?;
    let init = Event::Init { session_id: Some(output.session_id()), text: run.id.to_string() };
    Ok(output_stream(init, output, encoder, move |outcome| run_event(&run, &outcome)))
}
