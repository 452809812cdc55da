//! `/openapi.json`. `build.rs` makes the document, so it takes no heap, and no memory until it is read.

use hyper::header::CONTENT_TYPE;
use warp::Filter;
use warp::reply::with_header;

use super::route;
use crate::http::Routes;

const DOCUMENT: &str = include_str!(concat!(env!("OUT_DIR"), "/openapi.json"));

pub fn routes() -> Routes {
    let reply = || with_header(DOCUMENT, CONTENT_TYPE, "application/json");
    route(warp::path!("openapi.json").and(warp::get()).map(reply))
}
