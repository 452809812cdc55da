//! Downloading and committing a session's changes.

use std::path::Path;
use std::sync::Arc;

use execd_actors::CommitRequest;
use futures_util::stream;
use hyper::StatusCode;
use hyper::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use warp::Reply;
use warp::reply::with_header;

use crate::App;
use crate::error::ApiError;
use crate::request::{Body, Query};
use crate::routes::{Answer, json_reply};

pub async fn diff(id: String, query: Query, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    if let Some(format) = query.get("format").filter(|format| *format != "tar") {
        return Err(ApiError::invalid(format!("format must be \"tar\", not {format:?}")));
    }
    let diff = session.diff(query.get("path").map(Path::new)).await?;
    // On an error hyper closes the connection without the last chunk, which every client notices.
    let chunks = stream::unfold(diff, |mut diff| async { Some((diff.next().await?, diff)) });
    let archive = with_header(warp::reply::stream(chunks), CONTENT_TYPE, "application/gzip");
    Ok(with_header(archive, CONTENT_DISPOSITION, format!("attachment; filename=\"{}.tar.gz\"", session.id()))
        .into_response())
}

/// A misspelt field must not turn a careful commit into a full one, so none is ignored.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct CommitFields {
    strategy: Option<String>,
    paths: Option<IgnoredAny>,
    reset_upper_after: Option<bool>,
}

pub async fn commit(id: String, query: Query, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let fields: CommitFields = body.json()?;
    match fields.strategy.as_deref() {
        _ if fields.paths.is_some() => {
            return Err(ApiError::not_supported("this version cannot commit only some `paths`"));
        }
        None | Some("overwrite") => {}
        Some(other) => {
            return Err(ApiError::invalid(format!("strategy must be \"overwrite\", not {other:?}")));
        }
    }
    let request = CommitRequest {
        path: query.get("path").map(Into::into),
        reset_after: fields.reset_upper_after == Some(true),
    };
    let report = session.commit(request).await?;
    let dropped: Vec<_> = report
        .dropped
        .iter()
        .map(|item| json!({ "path": item.path.to_string_lossy(), "what": item.what }))
        .collect();
    let counts = json!({
        "added": report.added,
        "modified": report.modified,
        "deleted": report.deleted,
        "skipped": report.skipped,
        "dropped": dropped,
    });
    Ok(json_reply(StatusCode::OK, &counts))
}
