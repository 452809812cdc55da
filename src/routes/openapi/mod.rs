//! Rows for the routes that still match their own paths and are described in YAML.

use execd_api::paths::*;
use serde_json::Value;
use warp::{Filter, Rejection, Reply};

use crate::http::{Group, Route, Routes};

const DOCUMENT: &str = include_str!(concat!(env!("OUT_DIR"), "/openapi.json"));

pub trait Rows {
    fn rows(self, from_filter: fn(Routes) -> Vec<Group>) -> Vec<Group>;
}

impl Rows for Routes {
    fn rows(self, from_filter: fn(Routes) -> Vec<Group>) -> Vec<Group> {
        from_filter(self)
    }
}

impl Rows for Vec<Group> {
    fn rows(self, _: fn(Routes) -> Vec<Group>) -> Vec<Group> {
        self
    }
}

pub fn isolated_rows(filter: Routes) -> Vec<Group> {
    let gets = [SESSION, RUN, RUN_LOGS, DIFF, CHANGES, CHECKPOINTS, WATCH, SESSIONS, CAPABILITIES];
    let posts = [START_RUN, CREATE_SESSION, RUN_ONCE, COMMIT, REFRESH, RESET, CHECKPOINTS, ROLLBACK, FORK];
    let mut rows = Vec::from(posts.map(|path| Route::post(path, filter.clone(), |doc| doc)));
    rows.extend(gets.map(|path| Route::get(path, filter.clone(), |doc| doc)));
    rows.extend([SESSION, RUN, CHECKPOINT].map(|path| Route::delete(path, filter.clone(), |doc| doc)));
    vec![Group::new("", rows)]
}

pub fn file_rows(filter: Routes) -> Vec<Group> {
    let get = |path, label| Route::get(path, filter.clone(), |doc| doc).file_operation(label);
    let post = |path, label| Route::post(path, filter.clone(), |doc| doc).file_operation(label);
    let delete = |path, label| Route::delete(path, filter.clone(), |doc| doc).file_operation(label);
    let rows = vec![
        get(FILES_INFO, "info"),
        get(FILES_SEARCH, "search"),
        get(FILES_DOWNLOAD, "download"),
        post(FILES_UPLOAD, "upload"),
        post(FILES_MOVE, "rename"),
        post(FILES_PERMISSIONS, "chmod"),
        post(FILES_REPLACE, "replace"),
        delete(FILES, "delete"),
        get(DIRECTORIES_LIST, "listdir"),
        post(DIRECTORIES, "mkdir"),
        delete(DIRECTORIES, "rmdir"),
    ];
    ["", IDENTITY, SESSION].map(|prefix| Group::new("", rows.clone()).under(prefix, "")).into()
}

/// Fills in the operations that have no id, and the components that they need.
pub fn complete(document: &mut Value) {
    let old: Value = serde_json::from_str(DOCUMENT).expect("the build script wrote it");
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            if operation.is_object() && operation["operationId"].is_null() {
                *operation = serde_json::from_str(
                    &old["paths"][path][method]
                        .to_string()
                        .replace("schemas/Event", "schemas/TimestampedEvent"),
                )
                .expect("it was JSON");
            }
        }
    }
    for kind in ["parameters", "responses", "schemas"] {
        for (name, component) in old["components"][kind].as_object().into_iter().flatten() {
            if document["components"][kind][name].is_null() {
                document["components"][kind][name] = component.clone();
            }
        }
    }
}

pub fn route(
    filter: impl Filter<Extract = (impl Reply + 'static,), Error = Rejection> + Send + Sync + 'static,
) -> Routes {
    filter.map(Reply::into_response).boxed()
}

pub fn first_of(routes: impl IntoIterator<Item = Routes>) -> Routes {
    let last_first = Vec::from_iter(routes).into_iter().rev();
    last_first.reduce(|later, earlier| earlier.or(later).unify().boxed()).expect("a group has a route")
}
