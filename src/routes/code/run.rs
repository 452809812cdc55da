//! Running and interrupting code.

use std::sync::Arc;

use execd_interpreters::{Bundle, CodeEvent, Execution};
use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use serde::ser::{SerializeMap, Serializer};
use serde::{Deserialize, Serialize};
use serde_json::json;
use warp::reply::Response;

use crate::App;
use crate::http::events::{Frames, event_stream};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError};
use crate::routes::command;

#[derive(Deserialize)]
#[serde(expecting = "an object with `code`")]
struct Fields {
    code: String,
    context: Option<Target>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object with `language`")]
struct Target {
    id: Option<String>,
    language: Option<String>,
}

pub async fn start(query: Query, body: Body, app: Arc<App>) -> Answer {
    let (Fields { code, context }, frames) = (body.json()?, Frames::for_query(&query)?);
    if code.is_empty() {
        return Err(ApiError::invalid("code is empty"));
    }
    let Target { id, language } = context.unwrap_or_default();
    let execution = match (language.as_deref().unwrap_or_default(), id.filter(|id| !id.is_empty())) {
        (language @ ("" | "command" | "background-command"), _) => {
            return command::run(code, language == "background-command", &query, &app).await;
        }
        ("sql", _) => app.interpreter.run_sql(code)?,
        (_, Some(id)) => app.interpreter.get(&id).ok_or_else(|| unknown(&id))?.run(code),
        (language, None) => app.interpreter.default_context(language).await?.run(code),
    };
    Ok(stream_execution(execution, frames))
}

/// The status is OpenSandbox's.
fn unknown(id: &str) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR", format!("context {id} not found"))
}

fn stream_execution(execution: Execution, mut frames: Frames) -> Response {
    let pings = frames.open(&execution.id);
    let opening = frames.take();
    let rest = stream::unfold((execution, frames, pings), async |(mut execution, mut frames, mut pings)| {
        tokio::select! {
            biased;
            event = execution.next() => write(&mut frames, event?),
            _ = pings.tick() => frames.ping(),
        }
        Some((frames.take(), (execution, frames, pings)))
    });
    event_stream(stream::iter([opening]).chain(rest))
}

fn write(frames: &mut Frames, event: CodeEvent) {
    #[derive(Serialize)]
    struct Shown {
        #[serde(serialize_with = "with_text")]
        results: Bundle,
    }
    match event {
        CodeEvent::Stdout(text) => frames.event("stdout", json!({ "text": text })),
        CodeEvent::Stderr(text) => frames.event("stderr", json!({ "text": text })),
        CodeEvent::Count(count) => frames.event("execution_count", json!({ "execution_count": count })),
        CodeEvent::Result(results) => frames.event("result", Shown { results }),
        CodeEvent::Raised(error) | CodeEvent::Failed(error) => {
            frames.event("error", json!({ "error": error }))
        }
        CodeEvent::Complete(time) => {
            frames.event("execution_complete", json!({ "execution_time": time.as_millis() }))
        }
    }
}

/// Some SDKs read only `text`, and others only `text/plain`.
fn with_text<S: Serializer>(bundle: &Bundle, serializer: S) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    if let Some(text) = bundle.get("text/plain").or(bundle.get("text")) {
        map.serialize_entry("text", text)?;
    }
    for (kind, data) in bundle.iter().filter(|(kind, _)| *kind != "text") {
        map.serialize_entry(kind, data)?;
    }
    map.end()
}
