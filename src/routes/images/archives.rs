//! Loading and saving images as archives.

use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::Stream;
use hyper::header::CONTENT_TYPE;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use warp::Reply;
use warp::reply::with_header;

use super::list_reply;
use crate::App;
use crate::http::request::Query;
use crate::http::transfer::{CHUNK_BYTES, Chunk, ResponseWriter, receive_chunks};
use crate::http::{Answer, ApiError, holding};

const CHUNKS_IN_FLIGHT: usize = 2;

/// A request's body, for a thread that may block.
struct BlockingBody {
    chunks: mpsc::Receiver<Chunk>,
    chunk: Bytes,
    /// Carries the body's own error, with its status, past the code that reads.
    failure: Option<oneshot::Sender<ApiError>>,
}

impl Read for BlockingBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match self.chunks.blocking_recv() {
                Some(Ok(chunk)) => self.chunk = chunk,
                None if self.failure.is_some() => return Ok(0),
                failed => {
                    if let (Some(Err(error)), Some(failure)) = (failed, self.failure.take()) {
                        let _ = failure.send(error);
                    }
                    return Err(io::Error::other("the body was broken off"));
                }
            }
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

pub async fn load(
    query: Query,
    app: Arc<App>,
    body: impl Stream<Item = Result<impl Buf + Send + 'static, warp::Error>> + Send + 'static,
) -> Answer {
    let chunks = receive_chunks(body, app.settings.get().stall_timeout.0).await?;
    let (failure, mut failed) = oneshot::channel();
    let archive = BlockingBody { chunks, chunk: Bytes::new(), failure: Some(failure) };
    let loaded = app.sessions.images().load(archive, query.get("uri")).await;
    list_reply(loaded.map_err(|error| failed.try_recv().unwrap_or_else(|_| error.into()))?)
}

pub async fn save(query: Query, app: Arc<App>) -> Answer {
    let archive = app.sessions.images().save(query.required("source")?, query.get("uri")).await?;
    let stall_timeout = app.settings.get().stall_timeout.0;
    let (mut writer, body) =
        ResponseWriter::streaming(CancellationToken::new(), stall_timeout, CHUNK_BYTES, CHUNKS_IN_FLIGHT);
    tokio::task::spawn_blocking(move || {
        if archive.write_to(&mut writer) {
            writer.finish_body();
        }
    });
    let reply = with_header(body, CONTENT_TYPE, "application/x-tar").into_response();
    Ok(holding(reply, (CHUNKS_IN_FLIGHT + 2) * CHUNK_BYTES))
}
