//! Snapshots: taking one of a session or a sandbox, and `/v1/snapshots`.

use std::sync::Arc;

use execd_api::isolated::{SessionSnapshot, SnapshotRequest};
use execd_api::lifecycle::{
    CreateSnapshotRequest, Page, PageRequest, Snapshot, SnapshotState, SnapshotStatus,
};
use execd_api::{Time, paths};
use execd_images::Image;
use hyper::StatusCode;
use percent_encoding::percent_decode_str;
use warp::{Filter, Reply};

use super::{body, with};
use crate::App;
use crate::http::request::{Body, Query, query};
use crate::http::{Answer, ApiError, Group, Operation, Route, json_reply, param};

const NO_SNAPSHOT: &str = "There is no snapshot with this id or name";
/// OpenSandbox's. A snapshot here is always ready.
const STATES: [&str; 4] = ["Creating", "Ready", "Failed", "Deleting"];
const POSITIVE: &str = "a number from 1";

pub fn routes(app: &Arc<App>) -> Group {
    let id =
        || param("snapshot_id").map(|id: String| percent_decode_str(&id).decode_utf8_lossy().into_owned());
    let of_session = param("session_id").and(body(app)).and(with(app)).then(take_of_session);
    let of_sandbox = param("sandbox_id").and(body(app)).and(with(app)).then(take_of_sandbox);
    let routes = vec![
        Route::post(paths::SESSION_SNAPSHOTS, of_session, |doc| {
            taking(doc)
                .id("createSessionSnapshot")
                .summary("Keep a session's files and shell state beyond its end")
                .optional_body::<SnapshotRequest>()
                .json::<SessionSnapshot>(201, "The snapshot, which is on disk")
                .status(404, "There is no such session or checkpoint")
        }),
        Route::post(paths::SANDBOX_SNAPSHOTS, of_sandbox, |doc| {
            taking(doc)
                .id("createSnapshot")
                .summary("Keep a sandbox's files beyond its end")
                .optional_body::<CreateSnapshotRequest>()
                .json::<Snapshot>(202, "The snapshot, which is ready")
                .status(404, "There is no such sandbox")
        }),
        Route::get(paths::SNAPSHOTS, query().and(with(app)).then(list), |doc| {
            doc.id("listSnapshots")
                .summary("List the snapshots")
                .query::<String>("sandboxId", "Only those of this sandbox or session")
                .query::<String>("name", "Only those with this name")
                .query::<Vec<String>>("state", "If repeated, any may match")
                .query::<usize>("page", "From 1")
                .query::<usize>("pageSize", "By default 20")
                .json::<Page<Snapshot>>(200, "Newest first")
                .status(400, "A parameter is malformed")
        }),
        Route::get(paths::SNAPSHOT, id().and(with(app)).then(get), |doc| {
            doc.id("getSnapshot")
                .summary("Describe a snapshot")
                .json::<Snapshot>(200, "The snapshot")
                .status(404, NO_SNAPSHOT)
        }),
        Route::delete(paths::SNAPSHOT, id().and(with(app)).then(delete), |doc| {
            doc.id("deleteSnapshot")
                .summary("Delete a snapshot")
                .status(204, "It is gone. Sessions that began from it go on")
                .status(404, NO_SNAPSHOT)
                .status(500, "I/O failed")
        }),
    ];
    Group::new("snapshots", routes)
}

fn taking(doc: Operation) -> Operation {
    doc.status(400, "The request is malformed, or the session has no overlay that can be kept")
        .status(409, "The session stayed busy for `commit_wait`, or its layers or its workspace are gone")
        .status(413, "The snapshot would pass a limit on the layers")
        .status(429, "`upper_total_max_bytes` is reached")
        .status(500, "I/O failed")
        .status(503, "This host lacks what that needs")
}

fn describe(image: &Image) -> Snapshot {
    let description = image.snapshot().expect("it is a snapshot").description.clone();
    Snapshot {
        id: description.id,
        sandbox_id: description.session_id,
        name: description.name,
        status: SnapshotStatus { state: SnapshotState::Ready },
        created_at: Time(description.created_at),
        image: description.image,
        paths: description.overlays.into_iter().map(|overlay| overlay.path).collect(),
        size_bytes: image.size_bytes(),
    }
}

async fn take_of_session(id: String, body: Body, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let SnapshotRequest { name, checkpoint_id } = body.json()?;
    let taken = app.sessions.take_snapshot(&session, name, checkpoint_id).await?;
    let Snapshot { id, sandbox_id, name, created_at, image, paths, size_bytes, .. } = describe(&taken);
    let reply = SessionSnapshot {
        snapshot_id: id,
        name,
        session_id: sandbox_id,
        created_at,
        image,
        paths,
        size_bytes,
    };
    Ok(json_reply(StatusCode::CREATED, &reply))
}

async fn take_of_sandbox(id: String, body: Body, app: Arc<App>) -> Answer {
    let session = app.sandboxes.find(&id).ok_or_else(|| ApiError::no_sandbox(&id))?.created_session()?;
    let CreateSnapshotRequest { name } = body.json()?;
    let taken = app.sessions.take_snapshot(&session, name, None).await?;
    Ok(json_reply(StatusCode::ACCEPTED, &describe(&taken)))
}

async fn list(query: Query, app: Arc<App>) -> Answer {
    let page = PageRequest::new(query.parse("page", POSITIVE)?, query.parse("pageSize", POSITIVE)?);
    let page = page.map_err(ApiError::invalid)?;
    let states: Vec<_> = query.all("state").filter(|state| !state.is_empty()).collect();
    if let Some(state) =
        states.iter().find(|state| !STATES.iter().any(|known| known.eq_ignore_ascii_case(state)))
    {
        return Err(ApiError::invalid(format!("state must be one of {STATES:?}, not {state:?}")));
    }
    let is_wanted = |snapshot: &Snapshot| {
        (states.is_empty() || states.iter().any(|state| state.eq_ignore_ascii_case("Ready")))
            && query.get("sandboxId").is_none_or(|id| id.parse() == Ok(snapshot.sandbox_id))
            && query.get("name").is_none_or(|name| snapshot.name.as_deref() == Some(name))
    };
    let wanted = app.sessions.snapshots().iter().map(|image| describe(image)).filter(is_wanted).collect();
    Ok(json_reply(StatusCode::OK, &page.of(wanted, |snapshot| snapshot)))
}

async fn get(id: String, app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &describe(&*app.sessions.find_snapshot(&id)?)))
}

async fn delete(id: String, app: Arc<App>) -> Answer {
    app.sessions.delete_snapshot(&id).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
