//! Streams a run's output as events, within the `STREAMS` budget and without delaying other requests.

use std::future::poll_fn;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::Duration;

use execd_budget::{Reservation, STREAMS};
use execd_shell::{Outcome, Output, OutputEvent};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Interval, sleep};

use super::encoder::OutputEncoder;

/// More output than this is framed only with a permit.
const BULK_BYTES: usize = 1 << 10;
/// Of tokio's 128 units of work between two yields, what one turn at framing counts for.
const WORK_UNITS_PER_TURN: usize = 8;
/// How long a line that ends in `\r` waits for a `\n`. A writer's buffer can end between the two.
const RETURN_TIMEOUT: Duration = Duration::from_secs(1);

/// Framing short lines takes far longer than writing them, so a session with little CPU could keep every
/// runtime thread busy. Streams take turns at it instead, and leave one thread to all other requests.
static FRAMING: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(Handle::current().metrics().num_workers().saturating_sub(1).max(1)));

/// Where a stream's output comes from.
pub trait OutputSource: Send + Sync + 'static {
    /// How many chunks it may read ahead of its reader.
    const QUEUED_CHUNKS: usize = 3;

    /// `None` before `Finished` means that the rest is lost. This must be cancel safe.
    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync;
}

impl OutputSource for Output {
    const QUEUED_CHUNKS: usize = 0;

    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync {
        self.next()
    }
}

pub struct OutputStream<S> {
    source: S,
    pub encoder: OutputEncoder,
    pings: Interval,
    /// For unfinished lines, and for output that is not yet framed.
    charge: Reservation,
}

/// Why a stream has no more output.
pub enum OutputEnd {
    Finished(Outcome),
    Expired,
}

impl<S: OutputSource> OutputStream<S> {
    pub fn new(source: S, encoder: OutputEncoder, pings: Interval) -> Self {
        Self { source, encoder, pings, charge: STREAMS.charge(0) }
    }

    /// Waits until the encoder has frames, or the output ends.
    pub async fn advance(&mut self) -> Option<OutputEnd> {
        while self.encoder.frames.is_empty() {
            if self.encoder.unframed_bytes() > 0 {
                self.frame().await;
            } else if let Some(end) = self.read().await {
                return Some(end);
            }
        }
        None
    }

    async fn frame(&mut self) {
        if self.encoder.unframed_bytes() <= BULK_BYTES {
            return self.encoder.frame_some();
        }
        for _ in 0..WORK_UNITS_PER_TURN {
            tokio::task::consume_budget().await;
        }
        // Nothing is awaited while it is held, so a stalled client cannot keep it.
        let _permit = FRAMING.acquire().await;
        self.flush_under_pressure();
        if self.encoder.frames.is_empty() {
            self.encoder.frame_some();
        }
    }

    /// Unfinished lines could otherwise fill the budget, and then no stream could go on.
    fn flush_under_pressure(&mut self) {
        if STREAMS.is_under_pressure() {
            self.encoder.flush_long_lines();
        }
    }

    async fn read(&mut self) -> Option<OutputEnd> {
        self.flush_under_pressure();
        self.charge.resize(self.encoder.line_buffer_bytes() as u64);
        if !self.encoder.frames.is_empty() {
            return None;
        }
        // While the budget is used up, output stays in its pipe. The budget is looked at again on each
        // wake-up, because thousands of quiet streams may all get output at once.
        let is_full = STREAMS.is_full();
        let has_filled = poll_fn(|_| if STREAMS.is_full() { Poll::Ready(()) } else { Poll::Pending });
        let holds_return = self.encoder.holds_return();
        tokio::select! {
            biased;
            _ = self.pings.tick() => {
                self.encoder.frames.ping();
                self.encoder.shrink_line_buffers();
            }
            () = STREAMS.wait_for_room(), if is_full => {}
            () = has_filled, if !is_full => {}
            event = self.source.next(), if !is_full => match event {
                Some(OutputEvent::Stdout(bytes)) => self.accept(false, bytes),
                Some(OutputEvent::Stderr(bytes)) => self.accept(true, bytes),
                Some(OutputEvent::Finished(outcome)) => {
                    self.encoder.finish();
                    return Some(OutputEnd::Finished(outcome));
                }
                None => return Some(OutputEnd::Expired),
            },
            () = async { sleep(RETURN_TIMEOUT).await }, if holds_return && !is_full => self.encoder.flush_returns(),
        }
        None
    }

    fn accept(&mut self, is_stderr: bool, bytes: bytes::Bytes) {
        let held = self.encoder.line_buffer_bytes() + bytes.len() * (1 + S::QUEUED_CHUNKS);
        self.charge.resize(held as u64);
        self.encoder.accept(is_stderr, bytes);
    }
}
