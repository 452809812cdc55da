//! The plain replies that routes give.

use hyper::StatusCode;
use serde::Serialize;
use warp::Reply;
use warp::reply::Response;

use super::error::ApiError;

pub type Answer = Result<Response, ApiError>;

pub fn json_reply(status: StatusCode, body: &impl Serialize) -> Response {
    warp::reply::with_status(warp::reply::json(body), status).into_response()
}

/// Success with no data: 200 and `Content-Length: 0`.
pub fn done() -> Answer {
    Ok(warp::reply().into_response())
}
