//! `/v1/isolated`: sessions, their runs and their layers. This file has their rows of the route table.

mod branches;
mod capabilities;
mod changes;
mod create;
mod layers;
mod network;
mod one_shot;
mod runs;
mod state;

use std::sync::Arc;

use execd_api::{Event, Timestamped, isolated as api, paths};
use serde_json::json;
use warp::Filter;

use super::{body, scoped, with};
use crate::App;
use crate::http::request::query;
use crate::http::{Group, Operation, Route, param};

const MALFORMED_PARAMETER: &str = "A parameter is malformed";
const NO_SESSION: &str = "There is no such session";
const NO_RUN: &str = "There is no such session or run";
const NO_CHECKPOINT: &str = "There is no such session or checkpoint";
const ENDED: &str = "The session has ended";
const ENDED_OR_BUSY: &str = "The session has ended, or stayed busy for `commit_wait`";
const IO_FAILED: &str = "I/O failed";

pub fn routes(app: &Arc<App>) -> Vec<Group> {
    let capabilities = Route::get(paths::CAPABILITIES, with(app).map(capabilities::get), |doc| {
        doc.id("getCapabilities")
            .summary("Learn what works on this host")
            .json::<api::Capabilities>(200, "What the probes at start-up found")
    });
    vec![
        Group::new("sessions", [run_routes(app), session_routes(app)].concat())
            .describe(|doc| doc.status(503, "This host has no isolation")),
        Group::new("layers", [layer_routes(app), branch_routes(app)].concat()).describe(|doc| {
            doc.status(400, "The request is malformed, or the session has no such overlay")
                .status(404, "There is no such session, or it has no stored layer")
                .status(500, IO_FAILED)
                .status(503, "This host lacks what that needs")
        }),
        network::routes(app),
        Group::new("daemon", vec![capabilities]),
    ]
}

fn create_errors(doc: Operation) -> Operation {
    doc.status(400, "A field is malformed, or a path is missing or not allowed")
        .status(
            429,
            "There are `max_sessions` sessions, or the stored layers have reached `upper_total_max_bytes`",
        )
        .status(500, "A sandbox did not start, or I/O failed")
        .status(503, "This host lacks what the session needs. There is no fallback to less isolation")
}

fn filter_parameters(doc: Operation) -> Operation {
    doc.query::<String>(
        "path",
        "A directory in an overlay, to which names are then relative. By default a read takes the first \
         overlay, and a commit all",
    )
    .query::<String>("since", "A checkpoint's id, or `fork` for the session's start. A commit refuses it")
    .query::<Vec<String>>("exclude", "Leaves out what matches, in gitignore syntax")
    .query::<bool>("git", "Only what `git add -A` would stage")
}

fn session_routes(app: &Arc<App>) -> Vec<Route> {
    let id = || param("session_id");
    vec![
        Route::post(paths::CREATE_SESSION, body(app).and(with(app)).then(create::create), |doc| {
            create_errors(doc)
                .id("createSession")
                .summary("Create an isolated session")
                .body::<api::CreateRequest>()
                .json::<api::Session>(201, "The new session")
        }),
        Route::get(paths::SESSIONS, query().and(with(app)).then(state::list), |doc| {
            doc.id("listSessions")
                .summary("List the sessions")
                .query::<bool>("all", "Adds the retained ones")
                .query::<Vec<String>>(
                    "label",
                    "`key=value`, or `key` for any value. If repeated, all must match",
                )
                .json::<api::SessionList>(200, "The sessions")
                .status(400, MALFORMED_PARAMETER)
        }),
        Route::get(paths::SESSION, id().and(with(app)).then(state::get), |doc| {
            doc.id("getSession")
                .summary("Describe a session")
                .json::<api::Session>(200, "The session")
                .status(404, NO_SESSION)
        }),
        Route::delete(paths::SESSION, id().and(query()).and(with(app)).then(state::delete), |doc| {
            doc.id("deleteSession")
                .summary("End a session and all that runs in it")
                .query::<bool>("purge", "Also removes layers that would be retained")
                .status(200, "It has ended")
                .status(400, MALFORMED_PARAMETER)
                .status(404, NO_SESSION)
                .status(500, IO_FAILED)
        }),
    ]
}

fn run_routes(app: &Arc<App>) -> Vec<Route> {
    let start = param("session_id").and(query()).and(body(app)).and(scoped(app)).then(runs::start);
    let ids = || param("session_id").and(param("run_id"));
    vec![
        Route::post(paths::START_RUN, start, |doc| {
            doc.id("run")
                .line_endings()
                .summary("Run code in the session's shell")
                .description(
                    "The directory, variables, functions and options carry over. Hanging up stops the run.",
                )
                .sse()
                .body::<api::RunRequest>()
                .events::<Timestamped<Event>>(200, "The run")
                .json::<api::RunStatus>(202, "A background run has started")
                .status(404, NO_SESSION)
                .status(409, ENDED)
                .status(429, "There are `max_runs_per_session` or `max_runs` runs in progress")
                .status(500, IO_FAILED)
        }),
        Route::post(paths::RUN_ONCE, query().and(body(app)).and(scoped(app)).then(one_shot::run), |doc| {
            create_errors(doc)
                .id("runOnce")
                .line_endings()
                .summary("Create a session, run code in it and destroy it")
                .sse()
                .body::<api::RunOnceRequest>()
                .events::<Timestamped<Event>>(200, "The run")
                .status(409, ENDED)
        }),
        Route::get(paths::RUN, ids().and(with(app)).then(runs::status), |doc| {
            doc.id("getRun")
                .summary("Get a run's status")
                .json::<api::RunStatus>(200, "The status")
                .status(404, NO_RUN)
        }),
        Route::delete(paths::RUN, ids().and(with(app)).then(runs::stop), |doc| {
            doc.id("stopRun")
                .summary("Stop a run and all that it started")
                .status(200, "It has ended")
                .status(404, NO_RUN)
        }),
        Route::get(paths::RUN_LOGS, ids().and(query()).and(with(app)).then(runs::logs), |doc| {
            doc.id("getRunLogs")
                .summary("Read a background run's output")
                .cursor()
                .log(runs::CURSOR_HEADER, "The output from `cursor` on. The last 16 MiB are kept")
                .status(400, "The cursor is malformed, or the run is in the foreground")
                .status(404, NO_RUN)
                .status(500, IO_FAILED)
        }),
    ]
}

fn layer_routes(app: &Arc<App>) -> Vec<Route> {
    let id_and_query = || param("session_id").and(query());
    vec![
        Route::get(paths::CHANGES, id_and_query().and(with(app)).then(changes::list), |doc| {
            filter_parameters(doc)
                .id("listChanges")
                .summary("List what the session has changed")
                .json::<api::ChangeList>(200, "Sorted by path")
                .status(409, "The layer cannot be read safely, or went with its session")
                .status(413, "There are too many changes to list")
        }),
        Route::get(paths::WATCH, id_and_query().and(with(app)).then(changes::watch), |doc| {
            doc.query::<String>("path", "Picks one overlay by its path. By default it takes the first")
                .id("watchChanges")
                .summary("Follow changes to the session's files")
                .sse()
                .events::<Timestamped<api::WatchEvent>>(200, "Until the session ends")
                .status(409, ENDED)
                .status(429, "There are too many watchers")
        }),
        Route::get(paths::DIFF, id_and_query().and(with(app)).then(layers::diff), |doc| {
            let formats = json!({ "enum": ["tar", "patch"], "default": "tar" });
            let text = "An OCI image layer, or a patch for `git apply` whose leading `# skipped` lines name \
                        what git cannot express. If reading fails part way, the connection is cut";
            let content = json!({ "application/gzip": {}, "text/x-diff": {} });
            filter_parameters(doc)
                .id("getDiff")
                .summary("Download the session's changes")
                .query_with("format", "", formats)
                .response(200, json!({ "description": text, "content": content }))
                .status(409, "The layer cannot be exported, as when it holds a file named `.wh.*`")
                .status(413, "The diff exceeds `diff_max_bytes`")
        }),
        Route::post(
            paths::COMMIT,
            id_and_query().and(body(app)).and(with(app)).then(layers::commit),
            |doc| {
                filter_parameters(doc).id("commit").summary("Write the session's changes to its workspace")
                .optional_body::<api::CommitRequest>().json::<api::CommitReport>(200, "What was written")
                .status(409, "`COMMIT_CONFLICT` with `conflicts`, `SESSION_BUSY`, `SESSION_ENDED` or `LAYER_REFUSED`")
                .status(503, "Commit is turned off, or this host has no isolation")
            },
        ),
    ]
}

fn branch_routes(app: &Arc<App>) -> Vec<Route> {
    let id = || param("session_id");
    let delete_checkpoint = id().and(param("checkpoint_id")).and(with(app)).then(branches::delete);
    vec![
        Route::post(paths::RESET, id().and(body(app)).and(with(app)).then(branches::reset), |doc| {
            doc.id("reset")
                .summary("Go back to a fresh session under the same id")
                .status(200, "Its files, shell and processes are as new")
                .status(409, ENDED)
        }),
        Route::post(paths::REFRESH, id().and(body(app)).and(with(app)).then(branches::refresh), |doc| {
            let done = "The session sees the workspace as it is, except for files and directories that it \
                        has open";
            doc.id("refresh")
                .summary("See edits that were made to the workspace from outside the daemon")
                .status(200, done)
                .status(409, ENDED)
        }),
        Route::post(
            paths::CHECKPOINTS,
            id().and(body(app)).and(with(app)).then(branches::checkpoint),
            |doc| {
                doc.id("createCheckpoint")
                    .summary("Save the session's files and shell state")
                    .json::<api::Checkpoint>(201, "The checkpoint")
                    .status(409, ENDED_OR_BUSY)
                    .status(413, "The checkpoint would take the layers past their cap")
                    .status(
                        429,
                        "There are `max_checkpoints` checkpoints, or `upper_total_max_bytes` is reached",
                    )
            },
        ),
        Route::get(paths::CHECKPOINTS, id().and(with(app)).then(branches::list), |doc| {
            doc.id("listCheckpoints")
                .summary("List the session's checkpoints")
                .json::<api::CheckpointList>(200, "Oldest first")
                .status(409, ENDED)
        }),
        Route::delete(paths::CHECKPOINT, delete_checkpoint, |doc| {
            doc.id("deleteCheckpoint")
                .summary("Delete a checkpoint")
                .status(200, "It is gone")
                .status(404, NO_CHECKPOINT)
                .status(409, ENDED)
        }),
        Route::post(paths::ROLLBACK, id().and(body(app)).and(with(app)).then(branches::rollback), |doc| {
            doc.id("rollback")
                .summary("Go back to a checkpoint")
                .description("Running processes are killed. The other checkpoints stay valid.")
                .body::<api::RollbackRequest>()
                .status(200, "The files and shell state are the checkpoint's")
                .status(404, NO_CHECKPOINT)
                .status(409, ENDED)
        }),
        Route::post(paths::FORK, id().and(body(app)).and(with(app)).then(branches::fork), |doc| {
            let full = "They would exceed `max_sessions`, or `upper_total_max_bytes` is reached, so none \
                        was made";
            doc.id("fork")
                .summary("Make independent copies of the session")
                .optional_body::<api::ForkRequest>()
                .json::<api::Forks>(201, "The new sessions")
                .status(404, NO_CHECKPOINT)
                .status(409, ENDED_OR_BUSY)
                .status(413, "The body is too large, or the layers would outgrow their cap")
                .status(429, full)
        }),
    ]
}
