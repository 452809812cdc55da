//! Carries a reply from the thread that produces it to the client, in constant memory.
//!
//! Nothing leaves until a chunk is full. So a short reply has a length, and an early failure a
//! status. A later failure breaks the connection, which every client notices.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use execd_budget::STREAMS;
use futures_util::stream;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use rustix::buffer::spare_capacity;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use warp::Reply;
use warp::reply::Response;

use super::buffers::Buffers;
use crate::http::reply::Answer;
use crate::http::reply_body::holding;

pub const CHUNK_BYTES: usize = 256 << 10;
/// The chunk size while `STREAMS` is busy. It is slower, but many more replies fit.
const BUSY_CHUNK_BYTES: usize = 16 << 10;
const CHUNKS_IN_FLIGHT: usize = 4;

/// Lets a request's thread wait for its client, until the session cancels the request.
pub struct Waiter {
    runtime: Handle,
    cancel: CancellationToken,
}

impl Waiter {
    pub fn wait<T>(&self, event: impl Future<Output = T>) -> execd_files::Result<T> {
        self.runtime.block_on(self.cancel.run_until_cancelled(event)).ok_or(execd_files::Error::Ended)
    }
}

pub struct ResponseWriter {
    pub waiter: Waiter,
    pub status: StatusCode,
    headers: HeaderMap,
    stall_timeout: Duration,
    /// Taken when the head of the reply leaves.
    answer: Option<oneshot::Sender<Answer>>,
    /// Open from when the head leaves until a chunk cannot be sent.
    chunks: Option<mpsc::Sender<Bytes>>,
    /// Unless this is set when `chunks` closes, the body ends with an error.
    is_complete: Arc<AtomicBool>,
    chunk_bytes: usize,
    buffer: Vec<u8>,
    buffers: Buffers,
}

impl ResponseWriter {
    pub fn new(cancel: CancellationToken, stall_timeout: Duration) -> (Self, oneshot::Receiver<Answer>) {
        let (answer, answered) = oneshot::channel();
        let writer = Self {
            waiter: Waiter { runtime: Handle::current(), cancel },
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            stall_timeout,
            answer: Some(answer),
            chunks: None,
            is_complete: Arc::default(),
            chunk_bytes: CHUNK_BYTES,
            buffer: Vec::new(),
            buffers: Buffers::default(),
        };
        (writer, answered)
    }

    /// A writer whose reply is returned at once, for a producer that may be slow to fill a chunk.
    /// Call `finish_body` on success.
    pub fn streaming(
        cancel: CancellationToken,
        stall_timeout: Duration,
        chunk_bytes: usize,
        chunks_in_flight: usize,
    ) -> (Self, Response) {
        let (mut writer, _) = Self::new(cancel, stall_timeout);
        writer.answer = None;
        writer.chunk_bytes = chunk_bytes;
        let response = writer.open_body(chunks_in_flight);
        (writer, response)
    }

    /// `value` must be printable ASCII.
    pub fn header(&mut self, name: HeaderName, value: impl ToString) {
        self.headers.insert(name, HeaderValue::try_from(value.to_string()).expect("it is printable ASCII"));
    }

    pub fn content_type(&mut self, value: &'static str) {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static(value));
    }

    /// Sends up to `limit` bytes from where `file` stands. Returns how many there were.
    pub fn copy(&mut self, file: &File, limit: u64) -> io::Result<u64> {
        let mut left = limit;
        while left > 0 {
            self.send_if_full()?;
            let before = self.buffer.len();
            self.buffer.reserve_exact(self.chunk_bytes - before);
            let read = rustix::io::read(file, spare_capacity(&mut self.buffer))?;
            let kept = read.min(left.try_into().unwrap_or(usize::MAX));
            if kept == 0 {
                break;
            }
            self.buffer.truncate(before + kept);
            left -= kept as u64;
        }
        Ok(limit - left)
    }

    fn take_head(&mut self, body: impl Reply) -> Response {
        let mut response = body.into_response();
        *response.status_mut() = self.status;
        *response.headers_mut() = std::mem::take(&mut self.headers);
        response
    }

    fn open_body(&mut self, chunks_in_flight: usize) -> Response {
        let (sender, mut receiver) = mpsc::channel(chunks_in_flight);
        self.chunks = Some(sender);
        let is_complete = self.is_complete.clone();
        warp::reply::stream(stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|chunk| match chunk {
                None if !is_complete.load(Ordering::Acquire) => Some(Err("the reply was broken off")),
                chunk => chunk.map(Ok),
            })
        }))
        .into_response()
    }

    fn send_if_full(&mut self) -> io::Result<()> {
        if self.buffer.len() < self.chunk_bytes { Ok(()) } else { self.send_buffer() }
    }

    fn send_buffer(&mut self) -> io::Result<()> {
        let full = std::mem::replace(&mut self.buffer, self.buffers.take());
        let chunk = self.buffers.lend(full);
        self.send(chunk)
    }

    fn send(&mut self, chunk: Bytes) -> io::Result<()> {
        if let Some(answer) = self.answer.take() {
            if STREAMS.is_busy() {
                self.chunk_bytes = BUSY_CHUNK_BYTES;
            }
            let body = self.open_body(CHUNKS_IN_FLIGHT);
            // The first chunk, those in flight, and the one that waits to join them.
            let held = CHUNK_BYTES + (CHUNKS_IN_FLIGHT + 1) * self.chunk_bytes;
            let _ = answer.send(Ok(holding(self.take_head(body), held)));
        }
        let stalled = || io::Error::other("the client stopped reading");
        // After a failure `chunks` stays `None`, so an encoder that writes when dropped does not wait again.
        let chunks = self.chunks.take().ok_or_else(stalled)?;
        let sent = self.waiter.wait(chunks.send_timeout(chunk, self.stall_timeout));
        sent.map_err(io::Error::other)?.map_err(|_| stalled())?;
        self.chunks = Some(chunks);
        Ok(())
    }

    /// Sends the rest of a body whose head has left, and marks it as complete.
    pub fn finish_body(&mut self) {
        // A client that was told the length may have left already, with all of it.
        if self.flush().is_ok() {
            self.is_complete.store(self.chunks.is_some(), Ordering::Release);
        }
        self.chunks = None;
    }

    /// Ends a reply that was written here. Return the result as the request's answer.
    pub fn finish(&mut self) -> Answer {
        self.finish_body();
        let unsent = std::mem::take(&mut self.buffer);
        Ok(self.take_head(unsent))
    }

    pub fn close(self, outcome: Answer) {
        match (self.answer, outcome) {
            (Some(answer), outcome) => {
                let _ = answer.send(outcome);
            }
            (None, Err(error)) => tracing::info!(?error, "a file reply was broken off"),
            (None, Ok(_)) => {}
        }
    }
}

impl Write for ResponseWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_if_full()?;
        let mut length = bytes.len();
        if self.answer.is_none() {
            // Left to grow, each buffer in flight would double past `chunk_bytes`.
            let room = self.chunk_bytes - self.buffer.len();
            self.buffer.reserve_exact(room);
            length = length.min(room);
        }
        self.buffer.extend_from_slice(&bytes[..length]);
        Ok(length)
    }

    /// Does nothing before the head has left, so that a short reply keeps its length.
    fn flush(&mut self) -> io::Result<()> {
        if self.answer.is_some() || self.buffer.is_empty() { Ok(()) } else { self.send_buffer() }
    }
}
