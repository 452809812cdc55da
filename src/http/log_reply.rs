//! The reply that carries the log of a background command or run.

use execd_shell::log::Log;
use futures_util::stream;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use warp::Reply;
use warp::reply::{Response, with_header};

/// Streams the output from `cursor` to the log's present end, which `cursor_header` gives.
///
/// A piece is read only when the client has room for it. If one cannot be read, the connection is
/// broken short of the reply's length, which every client notices.
pub fn log_reply(log: &Log, cursor: u64, cursor_header: &'static str) -> Response {
    let reader = log.read(cursor..u64::MAX);
    let range = reader.unread();
    let pieces = stream::try_unfold(reader, |mut reader| async move {
        let piece = reader.next().await;
        let piece = piece.inspect_err(|error| tracing::info!(%error, "a log reply was broken off"));
        piece.map(|piece| piece.map(|piece| (piece, reader)))
    });
    let reply = with_header(warp::reply::stream(pieces), CONTENT_TYPE, "text/plain; charset=utf-8");
    let reply = with_header(reply, CONTENT_LENGTH, range.end - range.start);
    with_header(reply, cursor_header, range.end).into_response()
}
