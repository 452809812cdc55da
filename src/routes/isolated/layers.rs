//! Downloading and committing a session's changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_actors::{CommitRequest, DiffFormat};
use execd_layers::Strategy;
use futures_util::stream;
use hyper::StatusCode;
use hyper::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::Deserialize;
use serde_json::json;
use warp::Reply;
use warp::reply::with_header;

use crate::App;
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, holding, json_reply};

/// What an export holds while it waits: four chunks of 128 KiB, and the compressor's state.
const DIFF_BUFFER_BYTES: usize = 1 << 20;

pub async fn diff(id: String, query: Query, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let (format, content_type, extension) = match query.get("format") {
        None | Some("tar") => (DiffFormat::Tar, "application/gzip", "tar.gz"),
        Some("patch") => (DiffFormat::Patch, "text/x-diff", "patch"),
        Some(other) => {
            return Err(ApiError::invalid(format!("format must be \"tar\" or \"patch\", not {other:?}")));
        }
    };
    let diff = session.diff(query.get("path").map(Path::new), format).await?;
    // On an error hyper closes the connection without the last chunk, which every client notices.
    let chunks = stream::unfold(diff, |mut diff| async { Some((diff.next().await?, diff)) });
    let export = with_header(warp::reply::stream(chunks), CONTENT_TYPE, content_type);
    let disposition = format!("attachment; filename=\"{}.{extension}\"", session.id());
    Ok(holding(with_header(export, CONTENT_DISPOSITION, disposition).into_response(), DIFF_BUFFER_BYTES))
}

/// A misspelt field must not turn a careful commit into a full one, so none is ignored.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct CommitFields {
    strategy: Option<Strategy>,
    paths: Option<Vec<PathBuf>>,
    reset_upper_after: Option<bool>,
}

pub async fn commit(id: String, query: Query, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let fields: CommitFields = body.json()?;
    if fields.paths.as_ref().is_some_and(Vec::is_empty) {
        return Err(ApiError::invalid("paths is empty; leave it out to commit everything"));
    }
    let request = CommitRequest {
        path: query.get("path").map(Into::into),
        strategy: fields.strategy.unwrap_or_default(),
        paths: fields.paths,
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
