//! Carries a request's body to the thread that consumes it, in constant memory.

use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use execd_budget::{BODIES, Reservation};
use futures_util::Stream;
use tokio::sync::mpsc;

use super::buffers::Buffers;
use crate::http::request::{BodyReader, reserve};
use crate::http::{ApiError, MIN_READ_BYTES};

const CHUNKS_IN_FLIGHT: usize = 4;
/// Those in flight, and one at each end.
const CHUNKS_HELD: usize = CHUNKS_IN_FLIGHT + 2;

pub type Chunk = Result<Bytes, ApiError>;

/// The channel closes at the end of the body, or after an error.
pub async fn receive_chunks(
    body: impl Stream<Item = Result<impl Buf + Send + 'static, warp::Error>> + Send + 'static,
    stall_timeout: Duration,
) -> Result<mpsc::Receiver<Chunk>, ApiError> {
    let mut charge = BODIES.charge(0);
    reserve(&mut charge, (CHUNKS_HELD * MIN_READ_BYTES) as u64).await?;
    let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    tokio::spawn(pump(body, sender, charge, stall_timeout));
    Ok(chunks)
}

async fn pump(
    body: impl Stream<Item = Result<impl Buf, warp::Error>>,
    chunks: mpsc::Sender<Chunk>,
    mut charge: Reservation,
    stall_timeout: Duration,
) {
    let body = pin!(body);
    let mut body = BodyReader::new(body, stall_timeout);
    let mut buffers = Buffers::default();
    while let Some(chunk) = body.next().await.transpose() {
        // The connection reads larger chunks only while the budget has plenty of room.
        let held = CHUNKS_HELD * chunk.as_ref().map_or(0, Bytes::len);
        charge.resize(charge.amount().max(held as u64));
        // Letting go of the chunk at once lets hyper read into the same memory again.
        let chunk = chunk.map(|chunk| buffers.copy_of(chunk));
        let has_failed = chunk.is_err();
        let is_refused = chunks.send(chunk).await.is_err();
        if has_failed {
            return;
        }
        if is_refused {
            drop((buffers, charge));
            // Reading what the consumer has left keeps the connection usable.
            let rest = async { while let Ok(Some(_)) = body.next().await {} };
            let _ = tokio::time::timeout(stall_timeout, rest).await;
            return;
        }
    }
}
