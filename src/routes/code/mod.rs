//! `/code`: cells in Jupyter kernels, SQL, and the contexts that keep a kernel's state.

mod contexts;
mod run;

use std::sync::Arc;

use execd_api::code::{CodeRequest, ContextInfo, ContextRequest};
use execd_api::{Event, Timestamped, paths};
use warp::Filter;

use super::{body, command, scoped};
use crate::App;
use crate::http::request::query;
use crate::http::{Group, Route, param};

pub fn routes(app: &Arc<App>) -> Group {
    const UNKNOWN: &str = "There is no such context";
    let id = || param("context_id");
    let routes =
        vec![
            Route::post(paths::CODE, query().and(body(app)).and(scoped(app)).then(run::start), |doc| {
                doc.id("runCode")
                    .summary("Run a cell, SQL or a command")
                    .sse()
                    .body::<CodeRequest>()
                    .events::<Timestamped<Event>>(200, "The cell")
                    .status(429, "There are `max_contexts` contexts, or `max_commands` running commands")
                    .status(500, "The language or context is unknown, or a kernel did not start")
            }),
            Route::delete(paths::CODE, query().and(scoped(app)).then(command::interrupt), |doc| {
                doc.id("interruptCode")
                    .summary("Interrupt what is running. A context keeps its state")
                    .required_query("id", "The `text` of the `init` event")
                    .status(200, "It has been interrupted")
                    .status(400, "There is no `id`")
                    .status(500, "The id is unknown, or Jupyter refused")
            }),
            Route::post(paths::CREATE_CONTEXT, body(app).and(scoped(app)).then(contexts::create), |doc| {
                doc.id("createContext")
                    .summary("Start a kernel")
                    .body::<ContextRequest>()
                    .json::<ContextInfo>(200, "The kernel has answered")
                    .status(429, "There are `max_contexts` contexts")
                    .status(500, "The language is unknown, or its kernel did not start")
            }),
            Route::get(paths::CONTEXTS, query().and(scoped(app)).then(contexts::list), |doc| {
                doc.id("listContexts")
                    .summary("List the contexts")
                    .query::<String>("language", "")
                    .json::<Vec<ContextInfo>>(200, "In no order")
            }),
            Route::delete(paths::CONTEXTS, query().and(scoped(app)).then(contexts::delete_all), |doc| {
                doc.id("deleteContexts")
                    .summary("End every context of a language")
                    .required_query("language", "")
                    .status(200, "They have ended")
                    .status(400, "There is no `language`")
            }),
            Route::get(paths::CONTEXT, id().and(scoped(app)).then(contexts::get), |doc| {
                doc.id("getContext")
                    .summary("Describe a context")
                    .json::<ContextInfo>(200, "The context")
                    .status(404, UNKNOWN)
            }),
            Route::delete(paths::CONTEXT, id().and(scoped(app)).then(contexts::delete), |doc| {
                doc.id("deleteContext")
                    .summary("End a context's cell and kernel")
                    .status(200, "It has ended")
                    .status(404, UNKNOWN)
            }),
        ];
    Group::new("code", routes).also_in_sandboxes()
}
