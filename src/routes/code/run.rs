//! Running code, and streaming what it gives.

use execd_api::code::{CodeRequest, ContextChoice};
use execd_api::{Event, Failure, Output, milliseconds};
use execd_interpreters::CodeEvent;
use futures_util::stream;

use crate::http::events::{Frames, pinged_stream};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError};
use crate::routes::{Scoped, command};

pub async fn start(query: Query, body: Body, app: Scoped) -> Answer {
    let CodeRequest { code, context } = body.json()?;
    let frames = Frames::for_query(&query)?;
    if code.is_empty() {
        return Err(ApiError::invalid("code is empty"));
    }
    let ContextChoice { id, language } = context.unwrap_or_default();
    let execution = match (language.as_deref().unwrap_or_default(), id.filter(|id| !id.is_empty())) {
        (language @ ("" | "command" | "background-command"), _) => {
            return command::run(code, language == "background-command", &query, &app).await;
        }
        ("sql", _) => app.interpreter().await?.run_sql(code)?,
        (_, Some(id)) => app.interpreter().await?.get(&id).ok_or_else(|| unknown(&id))?.run(code),
        (language, None) => app.interpreter().await?.default_context(language).await?.run(code),
    };
    let init = Event::init(&execution.id);
    let events = stream::unfold(execution, |mut execution| async {
        Some((vec![to_event(execution.next().await?)], execution))
    });
    Ok(pinged_stream(frames, init, events))
}

/// It gives 500, as in OpenSandbox.
fn unknown(id: &str) -> ApiError {
    ApiError::runtime(format!("context {id} not found"))
}

fn to_event(event: CodeEvent) -> Event {
    match event {
        CodeEvent::Stdout(text) => Event::Stdout(Output { encoding: None, text }),
        CodeEvent::Stderr(text) => Event::Stderr(Output { encoding: None, text }),
        CodeEvent::Count(execution_count) => Event::ExecutionCount { execution_count },
        CodeEvent::Result(results) => Event::Result { results },
        CodeEvent::Raised(exception) | CodeEvent::Failed(exception) => Event::Error {
            run: None,
            error: Failure {
                ename: exception.ename,
                evalue: exception.evalue,
                exit_code: None,
                traceback: exception.traceback,
            },
            reason: None,
        },
        CodeEvent::Complete(time) => {
            Event::ExecutionComplete { run: None, execution_time: milliseconds(time), exit_code: None }
        }
    }
}
