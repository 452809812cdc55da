//! The router. Each group of routes is boxed, which keeps warp's types small.

mod code;
mod command;
mod endpoints;
mod files;
mod isolated;
mod metrics;
mod openapi;
mod pty;

use std::convert::Infallible;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::ALLOW;
use warp::path::FullPath;
use warp::reject::MethodNotAllowed;
use warp::reply::Response;
use warp::{Filter, Rejection, Reply};

use crate::App;
use crate::http::{ApiError, Routes, allowed_methods};

pub fn all(app: &Arc<App>) -> Routes {
    let ping = route(warp::path!("ping").and(warp::get()).map(warp::reply));
    let routes = first_of([
        ping,
        isolated::routes(app),
        command::routes(app),
        code::routes(app),
        pty::routes(app),
        metrics::routes(app),
        files::routes(app),
        endpoints::routes(app),
        openapi::routes(),
    ]);
    warp::path::full().and(routes.recover(unmatched).unify()).map(name_methods).boxed()
}

fn route(
    filter: impl Filter<Extract = (impl Reply + 'static,), Error = Rejection> + Send + Sync + 'static,
) -> Routes {
    filter.map(Reply::into_response).boxed()
}

/// They nest to the right, so a request pays only for the routes ahead of its own.
fn first_of(routes: impl IntoIterator<Item = Routes>) -> Routes {
    let last_first = Vec::from_iter(routes).into_iter().rev();
    last_first.reduce(|later, earlier| earlier.or(later).unify().boxed()).expect("a group has a route")
}

fn with(app: &Arc<App>) -> impl Filter<Extract = (Arc<App>,), Error = Infallible> + Clone + use<> {
    let app = app.clone();
    warp::any().map(move || app.clone())
}

async fn unmatched(rejection: Rejection) -> Result<Response, Rejection> {
    let error = match rejection.find::<MethodNotAllowed>() {
        Some(_) => ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "METHOD_NOT_ALLOWED",
            "this route takes another method",
        ),
        None => ApiError::new(StatusCode::NOT_FOUND, "NOT_FOUND", "there is no such route"),
    };
    Ok(error.into_response())
}

fn name_methods(path: FullPath, reply: Response) -> Response {
    match reply.status() {
        StatusCode::METHOD_NOT_ALLOWED => {
            warp::reply::with_header(reply, ALLOW, allowed_methods(path.as_str())).into_response()
        }
        _ => reply,
    }
}
