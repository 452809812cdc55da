//! Carries a reply from the thread that produces it to the client, in constant memory.
//!
//! Nothing leaves until a chunk is full. So a short reply has a length, and an early failure a
//! status. A later failure breaks the connection, which every client notices.

use std::fs::File;
use std::io::{self, Write};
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
/// Slower, but it lets many more replies fit in `STREAMS`.
const BUSY_CHUNK_BYTES: usize = 16 << 10;
const CHUNKS_IN_FLIGHT: usize = 4;

/// Lets a request's thread wait for its client, for as long as the session lives.
pub struct Waiter {
    runtime: Handle,
    deleted: CancellationToken,
}

impl Waiter {
    pub fn wait<T>(&self, event: impl Future<Output = T>) -> execd_files::Result<T> {
        self.runtime.block_on(self.deleted.run_until_cancelled(event)).ok_or(execd_files::Error::Ended)
    }
}

pub struct ResponseWriter {
    pub waiter: Waiter,
    pub status: StatusCode,
    headers: HeaderMap,
    stall_timeout: Duration,
    /// Taken when the head of the reply leaves.
    answer: Option<oneshot::Sender<Answer>>,
    /// For the chunks, and then `None` if they were all.
    stream: Option<mpsc::Sender<Option<Bytes>>>,
    chunk_bytes: usize,
    buffer: Vec<u8>,
    buffers: Buffers,
}

impl ResponseWriter {
    pub fn new(deleted: CancellationToken, stall_timeout: Duration) -> (Self, oneshot::Receiver<Answer>) {
        let (answer, answered) = oneshot::channel();
        let writer = Self {
            waiter: Waiter { runtime: Handle::current(), deleted },
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            stall_timeout,
            answer: Some(answer),
            stream: None,
            chunk_bytes: CHUNK_BYTES,
            buffer: Vec::new(),
            buffers: Buffers::default(),
        };
        (writer, answered)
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

    fn dress(&mut self, body: impl Reply) -> Response {
        let mut response = body.into_response();
        (*response.status_mut(), *response.headers_mut()) = (self.status, std::mem::take(&mut self.headers));
        response
    }

    fn send_if_full(&mut self) -> io::Result<()> {
        if self.buffer.len() < self.chunk_bytes { Ok(()) } else { self.send_buffer() }
    }

    fn send_buffer(&mut self) -> io::Result<()> {
        let full = std::mem::replace(&mut self.buffer, self.buffers.take());
        let chunk = self.buffers.lend(full);
        self.send(Some(chunk))
    }

    fn send(&mut self, chunk: Option<Bytes>) -> io::Result<()> {
        if let Some(answer) = self.answer.take() {
            if STREAMS.is_busy() {
                self.chunk_bytes = BUSY_CHUNK_BYTES;
            }
            let (sender, receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
            let chunks = stream::unfold(receiver, |mut receiver| async {
                let chunk = receiver.recv().await.ok_or("the reply was broken off").transpose()?;
                Some((chunk, receiver))
            });
            // The first chunk, those in flight, and the one that waits to join them.
            let held = CHUNK_BYTES + (CHUNKS_IN_FLIGHT + 1) * self.chunk_bytes;
            let _ = answer.send(Ok(holding(self.dress(warp::reply::stream(chunks)), held)));
            self.stream = Some(sender);
        }
        let stream = self.stream.as_ref().expect("the head has left");
        let sent =
            self.waiter.wait(stream.send_timeout(chunk, self.stall_timeout)).map_err(io::Error::other)?;
        sent.map_err(|_| io::Error::other("the client stopped reading"))
    }

    /// Ends a reply that was written here. Return the result as the request's answer.
    pub fn finish(&mut self) -> Answer {
        let mut rest = std::mem::take(&mut self.buffer);
        if self.stream.is_some() {
            // A client that was told the length may have left already, with all of it.
            drop(self.send(Some(std::mem::take(&mut rest).into())).and_then(|()| self.send(None)));
        }
        Ok(self.dress(rest))
    }

    pub fn close(self, outcome: Answer) {
        match (self.answer, outcome) {
            (Some(answer), outcome) => drop(answer.send(outcome)),
            (None, Err(error)) => tracing::info!(?error, "a file reply was broken off"),
            (None, Ok(_)) => {}
        }
    }
}

impl Write for ResponseWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_if_full()?;
        self.buffer.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
