//! Charges `STREAMS` for what the producer of a reply holds. The connection charges for what hyper holds.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use execd_budget::{Reservation, STREAMS};
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::CONNECTION;
use hyper::{Response, StatusCode};
use warp::Reply;

use super::connection::ConnectionState;
use super::error::ApiError;

/// A reply up to this size fits in the socket's buffer, and is never refused.
const SMALL_REPLY_BYTES: u64 = 64 << 10;
/// While `STREAMS` is busy, hyper gets no more of a reply once it holds this much.
const BUSY_UNFLUSHED_BYTES: usize = 16 << 10;

/// A response extension that says how its body is produced.
#[derive(Clone, Copy)]
pub enum Producer {
    /// It holds this many bytes while it waits for the client.
    Buffered(usize),
    /// It charges for itself. Cutting the stream would end its run, so `stall_timeout` does not apply.
    Events,
    /// A proxied server. The proxy sets no limit on duration, so `stall_timeout` does not apply.
    Proxy,
}

/// Declares that the producer of `response` holds `bytes` while it waits for the client.
pub fn holding<B>(mut response: Response<B>, bytes: usize) -> Response<B> {
    response.extensions_mut().insert(Producer::Buffered(bytes));
    response
}

/// Refuses a large reply for which there is no room. Only for a request that has changed nothing.
pub fn admit(reply: warp::reply::Response) -> warp::reply::Response {
    let bytes = match reply.extensions().get() {
        Some(&Producer::Buffered(bytes)) => bytes as u64,
        _ => reply.body().size_hint().lower(),
    };
    // A reply that is larger than the whole budget can still be had while there are few others.
    let needed = bytes.min(STREAMS.limit() / 2);
    if bytes > SMALL_REPLY_BYTES && STREAMS.used().saturating_add(needed) > STREAMS.limit() {
        return ApiError::from(STREAMS.refuse()).into_response();
    }
    reply
}

pub struct ReplyBody<B> {
    body: B,
    state: Arc<ConnectionState>,
    charge: Reservation,
    is_proxied: bool,
    /// Whether no request can follow on this connection.
    is_last: bool,
    /// Whether `body` was pending when it was last polled.
    is_pending: bool,
}

impl<B> ReplyBody<B> {
    pub fn wrap(reply: Response<B>, state: Arc<ConnectionState>) -> Response<Self> {
        let producer = reply.extensions().get().copied().unwrap_or(Producer::Buffered(0));
        state.may_stall.store(!matches!(producer, Producer::Buffered(_)), Relaxed);
        let charge = STREAMS.charge(if let Producer::Buffered(bytes) = producer { bytes as u64 } else { 0 });
        let is_proxied = matches!(producer, Producer::Proxy);
        let is_last = reply.status() == StatusCode::SWITCHING_PROTOCOLS
            || reply.headers().get(CONNECTION).is_some_and(|value| value == "close");
        reply.map(|body| Self { body, state, charge, is_proxied, is_last, is_pending: false })
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for ReplyBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        // Left alone, hyper takes 400 KiB before it writes. A pending body is always polled again,
        // because it may be in a queue where others wait behind it.
        if !self.is_pending
            && self.state.unflushed_bytes.load(Relaxed) >= BUSY_UNFLUSHED_BYTES
            && STREAMS.is_busy()
        {
            self.state.awaits_flush.store(true, Relaxed);
            return Poll::Pending;
        }
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.is_pending = frame.is_pending();
        let frame = ready!(frame);
        let bytes = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        self.state.unflushed_bytes.fetch_add(bytes, Relaxed);
        if self.is_proxied {
            // The client library reads one chunk ahead, into a buffer that grows to twice the largest.
            let amount = self.charge.amount().max(2 * bytes as u64);
            self.charge.resize(amount);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B> Drop for ReplyBody<B> {
    fn drop(&mut self) {
        self.state.in_request.store(self.is_last, Relaxed);
    }
}
