//! Downloading and committing a session's changes.

use std::sync::Arc;

use execd_actors::{CommitRequest, DiffFormat};
use execd_api::isolated as api;
use execd_layers::{CommitReport, Strategy};
use hyper::StatusCode;
use hyper::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use warp::Reply;
use warp::reply::with_header;

use crate::App;
use crate::http::request::{Body, Query};
use crate::http::transfer::ResponseWriter;
use crate::http::{Answer, ApiError, holding, json_reply};

const DIFF_CHUNK_BYTES: usize = 128 << 10;
const DIFF_CHUNKS_IN_FLIGHT: usize = 2;
/// What an export holds while it waits: four chunks of 128 KiB, and the compressor's state.
const DIFF_BUFFER_BYTES: usize = 1 << 20;

pub fn filters(query: &Query) -> Result<api::Filters, ApiError> {
    Ok(api::Filters {
        since: query.get("since").map(Into::into),
        path: query.get("path").map(Into::into),
        exclude: query.all("exclude").filter(|pattern| !pattern.is_empty()).map(Into::into).collect(),
        git: query.parse("git", "true or false")?.unwrap_or(false),
    })
}

pub async fn diff(id: String, query: Query, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let (format, content_type, extension) = match query.get("format") {
        None | Some("tar") => (DiffFormat::Tar, "application/gzip", "tar.gz"),
        Some("patch") => (DiffFormat::Patch, "text/x-diff", "patch"),
        Some(other) => {
            return Err(ApiError::invalid(format!("format must be \"tar\" or \"patch\", not {other:?}")));
        }
    };
    let export = session.export(&filters(&query)?, format).await?;
    let stall_timeout = app.settings.get().stall_timeout.0;
    let (mut writer, body) = ResponseWriter::streaming(
        export.cancellation(),
        stall_timeout,
        DIFF_CHUNK_BYTES,
        DIFF_CHUNKS_IN_FLIGHT,
    );
    tokio::task::spawn_blocking(move || {
        // After a failure hyper closes the connection without the last chunk, which every client notices.
        if export.write_to(&mut writer) {
            writer.finish_body();
        }
    });
    let export = with_header(body, CONTENT_TYPE, content_type);
    let disposition = format!("attachment; filename=\"{}.{extension}\"", session.id());
    Ok(holding(with_header(export, CONTENT_DISPOSITION, disposition).into_response(), DIFF_BUFFER_BYTES))
}

pub async fn commit(id: String, query: Query, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let fields: api::CommitRequest = body.json()?;
    if fields.paths.as_ref().is_some_and(Vec::is_empty) {
        return Err(ApiError::invalid("paths is empty; leave it out to commit everything"));
    }
    let request = CommitRequest {
        filters: filters(&query)?,
        strategy: match fields.strategy.unwrap_or_default() {
            api::Strategy::Overwrite => Strategy::Overwrite,
            api::Strategy::SkipExisting => Strategy::SkipExisting,
            api::Strategy::FailOnConflict => Strategy::FailOnConflict,
        },
        paths: fields.paths,
        reset_after: fields.reset_upper_after == Some(true),
    };
    let CommitReport { added, modified, deleted, skipped, dropped } = session.commit(request).await?;
    let dropped = dropped
        .into_iter()
        .map(|item| api::Dropped { path: item.path.to_string_lossy().into_owned(), what: item.what })
        .collect();
    Ok(json_reply(StatusCode::OK, &api::CommitReport { added, deleted, dropped, modified, skipped }))
}
