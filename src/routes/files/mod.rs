//! `/files` and `/directories`: for the host, for a chosen identity, and for an isolated session.
//! This file has their rows of the route table.

mod download;
mod edits;
mod listing;
mod target;
mod upload;

use std::num::NonZeroU64;
use std::sync::Arc;

use execd_api::{files as api, paths};
use serde_json::json;
use warp::Filter;
use warp::header::headers_cloned;

use self::target::target;
use super::body;
use crate::App;
use crate::http::request::{ignored_fields, query};
use crate::http::{Group, Operation, Route};

const MISSING: &str = "There is no such file, or no such session";

pub fn routes(app: &Arc<App>) -> Vec<Group> {
    let rows = [listing_routes(app), transfer_routes(app), edit_routes(app)].concat();
    vec![
        Group::new("files", rows.clone()).describe(common_errors).also_in_sandboxes(),
        Group::new("files", rows.clone())
            .under(paths::IDENTITY, "AsIdentity")
            .describe(|doc| common_errors(doc).status(503, "The daemon cannot take that identity"))
            .also_in_sandboxes(),
        Group::new("files", rows).under(paths::SESSION, "InSession").describe(|doc| {
            common_errors(doc)
                .status(403, "The mount is read-only, or the daemon refuses the caller")
                .status(404, "There is no such session")
                .status(409, "The session has ended")
                .status(413, "The body is too large, or the write would take the layers past their cap")
                .status(503, "This host has no isolation")
        }),
    ]
}

fn common_errors(doc: Operation) -> Operation {
    doc.status(400, "The request is malformed, or a path leads where the API does not go")
        .status(429, "Too many file requests are in progress")
        .status(500, "The filesystem refused, as for permission denied or a full disk")
}

fn repeated_path(doc: Operation) -> Operation {
    doc.query::<Vec<String>>("path", "May be repeated")
}

fn listing_routes(app: &Arc<App>) -> Vec<Route> {
    vec![
        Route::get(paths::FILES_INFO, target(app).and(query()).then(listing::info), |doc| {
            repeated_path(doc)
                .id("describeFiles")
                .summary("Describe files, without following symlinks")
                .json::<api::EntriesByPath>(200, "By each path as it was given")
                .status(404, MISSING)
        })
        .file_operation("info"),
        Route::get(paths::FILES_SEARCH, target(app).and(query()).then(listing::search), |doc| {
            let pattern = json!({ "type": "string", "default": "**" });
            doc.id("searchFiles")
                .summary("Find files below a directory")
                .required_query("path", "")
                .query_with("pattern", "A glob. With no `/` it matches the name, at any depth", pattern)
                .json::<Vec<api::Entry>>(200, "Depth first")
                .status(404, MISSING)
        })
        .file_operation("search"),
        Route::get(paths::DIRECTORIES_LIST, target(app).and(query()).then(listing::list), |doc| {
            let depth = json!({ "type": "integer", "minimum": 0, "default": 1 });
            doc.id("listDirectory")
                .summary("List a directory")
                .required_query("path", "")
                .query_with("depth", "", depth)
                .json::<Vec<api::Entry>>(200, "Depth first")
                .status(404, MISSING)
        })
        .file_operation("listdir"),
    ]
}

fn transfer_routes(app: &Arc<App>) -> Vec<Route> {
    let download = target(app).and(query()).and(headers_cloned()).then(download::download);
    let upload = target(app)
        .and(headers_cloned())
        .and(ignored_fields())
        .and(warp::body::stream())
        .then(upload::upload);
    vec![
        Route::get(paths::FILES_DOWNLOAD, download, |doc| {
            let text = json!({ "type": "string" });
            let whole = json!({
                "description": "The bytes, or with `offset` or `limit` the lines",
                "headers": { "Last-Modified": { "schema": text }, "Content-Disposition": { "schema": text } },
                "content": { "application/octet-stream": {}, "text/plain": {} },
            });
            let partial = json!({
                "description": "The first range that holds a byte",
                "headers": { "Content-Range": { "required": true, "schema": text } },
                "content": { "application/octet-stream": {} },
            });
            doc.id("downloadFile")
                .summary("Read a file, a range of its bytes, or some of its lines")
                .required_query("path", "")
                .query::<NonZeroU64>("offset", "The first line")
                .query::<NonZeroU64>("limit", "How many lines")
                .header("Range", "Not with `offset` or `limit`")
                .header("If-Range", "The `ETag`, or the `Last-Modified` date")
                .response(200, whole)
                .response(206, partial)
                .status(404, MISSING)
                .status(416, "The range is malformed, or lies past the end")
        })
        .file_operation("download"),
        Route::post(paths::FILES_UPLOAD, upload, |doc| {
            doc.id("uploadFiles")
                .summary("Write files")
                .description(
                    "A file takes its name only when it has arrived whole. Missing directories are made.",
                )
                .upload::<api::UploadForm>(json!({ "metadata": { "contentType": "application/json" } }))
                .status(200, "All are written")
        })
        .file_operation("upload"),
    ]
}

fn edit_routes(app: &Arc<App>) -> Vec<Route> {
    let replace = target(app).and(query()).and(body(app)).then(edits::replace);
    vec![
        Route::post(paths::FILES_MOVE, target(app).and(body(app)).then(edits::rename), |doc| {
            doc.id("moveFiles")
                .summary("Move files and directories")
                .description("A destination that exists is replaced in a session, and gives 500 elsewhere.")
                .body::<Vec<api::Move>>()
                .status(200, "All are moved")
                .status(404, MISSING)
        })
        .file_operation("rename"),
        Route::post(
            paths::FILES_PERMISSIONS,
            target(app).and(body(app)).then(edits::set_permissions),
            |doc| {
                doc.id("setPermissions")
                    .summary("Set modes and owners")
                    .optional_body::<api::PermissionsByPath>()
                    .status(200, "All are set")
            },
        )
        .file_operation("chmod"),
        Route::post(paths::FILES_REPLACE, replace, |doc| {
            // OpenAPI cannot say that a reply's body is optional.
            doc.id("replaceText")
                .summary("Replace every occurrence of a text in files")
                .query::<String>("verbose", "`true` asks for the counts, and is the default in a session")
                .optional_body::<api::Replacements>()
                .status(
                    200,
                    "An empty body, or if `verbose` a JSON object with a `ReplacementCount` for each path",
                )
                .define::<api::ReplacementCount>()
                .status(404, MISSING)
        })
        .file_operation("replace"),
        Route::delete(paths::FILES, target(app).and(query()).then(edits::remove_files), |doc| {
            repeated_path(doc)
                .id("deleteFiles")
                .summary("Delete files and symlinks")
                .status(200, "None of them exists")
        })
        .file_operation("delete"),
        Route::post(paths::DIRECTORIES, target(app).and(body(app)).then(edits::make_directories), |doc| {
            doc.id("makeDirectories")
                .summary("Make directories and their parents")
                .optional_body::<api::PermissionsByPath>()
                .status(200, "All of them exist")
        })
        .file_operation("mkdir"),
        Route::delete(paths::DIRECTORIES, target(app).and(query()).then(edits::remove_trees), |doc| {
            repeated_path(doc)
                .id("deleteDirectories")
                .summary("Delete directories and all in them")
                .status(200, "None of them exists")
        })
        .file_operation("rmdir"),
    ]
}
