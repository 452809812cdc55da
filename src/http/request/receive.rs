//! Receives a request's body, within `max_body_bytes` and the `BODIES` budget.

use std::time::Duration;

use bytes::{Buf, Bytes};
use execd_budget::{BODIES, BodyCharge, Reservation};
use execd_conf::Settings;
use futures_util::{Stream, StreamExt};
use tokio::time::{Instant, timeout};

use crate::http::connection::{STALL_CHECK_INTERVAL, STALL_TIMEOUT_UNDER_PRESSURE};
use crate::http::error::ApiError;

/// A body up to this size is never refused. It costs less than its connection does.
const TINY_BODY_BYTES: u64 = 4 << 10;
/// A quarter of the budget is kept for bodies up to this size.
const SMALL_BODY_BYTES: u64 = 256 << 10;
/// While others are refused, a body must bring this much in each `STALL_TIMEOUT_UNDER_PRESSURE`.
const MIN_PROGRESS_BYTES: usize = 16 << 10;
/// What a JSON key or value can take once parsed, beyond its text. An array or object takes twice that.
const PARSED_VALUE_BYTES: u64 = 64;

/// Raises `charge` to `total` bytes. It waits a moment for room, and then refuses.
pub async fn reserve(charge: &mut Reservation, total: u64) -> Result<(), ApiError> {
    if total <= TINY_BODY_BYTES.max(charge.amount()) {
        charge.resize(total);
        return Ok(());
    }
    let limit = BODIES.limit();
    let ceiling = if total <= SMALL_BODY_BYTES { limit } else { limit / 4 * 3 };
    // A body that `max_body_bytes` allows must fit while there are few others, whatever the budget.
    let ceiling = ceiling.saturating_add(total.saturating_sub(limit / 2));
    charge.merge(BODIES.reserve_below(total - charge.amount(), ceiling).await?);
    Ok(())
}

/// Reads a body in chunks, and fails if it stalls.
pub struct BodyReader<S> {
    stream: S,
    stall_timeout: Duration,
    /// These three start again with each `MIN_PROGRESS_BYTES`.
    received: usize,
    waited: Duration,
    refusals_before: u64,
}

impl<S: Stream<Item = Result<B, warp::Error>> + Unpin, B: Buf> BodyReader<S> {
    pub fn new(stream: S, stall_timeout: Duration) -> Self {
        Self {
            stream,
            stall_timeout,
            received: 0,
            waited: Duration::ZERO,
            refusals_before: BODIES.refusals(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        let began = Instant::now();
        let chunk = loop {
            if self.waited + began.elapsed() >= STALL_TIMEOUT_UNDER_PRESSURE
                && BODIES.refusals() > self.refusals_before
            {
                return Err(ApiError::stalled(
                    "the body stopped arriving while bodies_total_max_bytes was reached",
                ));
            }
            match timeout(STALL_CHECK_INTERVAL, self.stream.next()).await {
                Ok(chunk) => break chunk.transpose(),
                Err(_) if began.elapsed() < self.stall_timeout => {}
                Err(_) => return Err(ApiError::stalled("the body stopped arriving for stall_timeout")),
            }
        };
        let chunk = chunk.map_err(|error| ApiError::invalid(format!("cannot read the body: {error}")))?;
        self.waited += began.elapsed();
        self.received += chunk.as_ref().map_or(0, Buf::remaining);
        if self.received >= MIN_PROGRESS_BYTES {
            self.received = 0;
            self.waited = Duration::ZERO;
            self.refusals_before = BODIES.refusals();
        }
        Ok(chunk.map(|mut chunk| chunk.copy_to_bytes(chunk.remaining())))
    }
}

/// Reads a whole JSON body. The request stays charged for it, and for what parsing it may add.
pub async fn read_json(
    stream: impl Stream<Item = Result<impl Buf, warp::Error>>,
    content_length: Option<u64>,
    settings: &Settings,
) -> Result<Vec<u8>, ApiError> {
    let limit = settings.max_body_bytes.ceiling();
    let stream = std::pin::pin!(stream);
    let mut reader = BodyReader::new(stream, settings.stall_timeout.0);
    let mut charge = BODIES.charge(0);
    let mut bytes = Vec::new();
    // All of a known length is reserved first. Otherwise many bodies could each get a part, and all fail.
    make_room(&mut bytes, &mut charge, content_length.unwrap_or(0), limit).await?;
    while let Some(chunk) = reader.next().await? {
        let needed = (bytes.len() + chunk.len()) as u64;
        make_room(&mut bytes, &mut charge, needed, limit).await?;
        bytes.extend_from_slice(&chunk);
    }
    let growth = count_values(&bytes, settings.max_json_depth)? * PARSED_VALUE_BYTES;
    if growth > TINY_BODY_BYTES.max(BODIES.limit() / 2) {
        return Err(ApiError::too_large(format!(
            "the body has so many values that they would take over half of bodies_total_max_bytes ({})",
            BODIES.limit()
        )));
    }
    reserve(&mut charge, bytes.len() as u64 + growth).await?;
    BodyCharge::set(charge);
    Ok(bytes)
}

async fn make_room(
    bytes: &mut Vec<u8>,
    charge: &mut Reservation,
    needed: u64,
    limit: u64,
) -> Result<(), ApiError> {
    if needed > limit {
        return Err(ApiError::too_large(format!("the body exceeds max_body_bytes ({limit})")));
    }
    if needed > charge.amount() {
        let capacity = needed.max(charge.amount() * 2).min(limit);
        reserve(charge, capacity).await?;
        // With no limit set, a client can declare more than there is.
        let more = usize::try_from(capacity).unwrap_or(usize::MAX) - bytes.len();
        bytes
            .try_reserve_exact(more)
            .map_err(|error| ApiError::too_large(format!("cannot hold the body: {error}")))?;
    }
    Ok(())
}

/// Counts keys and values, and each array or object twice more. It also checks the depth, because the
/// parser's own limit is fixed and does not cover the fields that it skips.
fn count_values(json: &[u8], max_depth: usize) -> Result<u64, ApiError> {
    let mut values = 0;
    let mut depth = 0_usize;
    let mut rest = json;
    while let Some(byte) = rest.split_off_first() {
        match byte {
            b'"' => rest = after_string(rest),
            b'[' | b'{' if depth == max_depth => {
                return Err(ApiError::too_large(format!(
                    "the body nests deeper than max_json_depth ({max_depth})"
                )));
            }
            b'[' | b'{' => {
                depth += 1;
                values += 2;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => values += 1,
            _ => {}
        }
    }
    Ok(values)
}

/// What follows the closing quote of the string in which `json` begins.
fn after_string(mut json: &[u8]) -> &[u8] {
    while let Some(index) = memchr::memchr2(b'"', b'\\', json) {
        if json[index] == b'"' {
            return &json[index + 1..];
        }
        json = json.get(index + 2..).unwrap_or_default();
    }
    &[]
}
