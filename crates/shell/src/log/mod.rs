//! Output that is kept for later readers, and read by byte offset.
//!
//! A log is a sequence of blocks and a tail that is still filling. Full blocks move to a file that all
//! logs share. The oldest blocks are trimmed to the log's capacity, its session's cap and `execd_budget::LOGS`.
//! A `Recording` adds cursors, for clients that follow the output while it is written.

mod block;
mod file;
mod reader;
mod recording;
mod ring;
mod table;
mod tap;
mod throttle;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use uuid::Uuid;

use self::block::Block;
use self::reader::LogReader;
pub use self::recording::{Cursor, CursorEvent, FollowError, Pacing, Recording, StdStream};
use self::ring::Ring;
use self::table::table;
use self::throttle::Throttle;
use crate::output::{Output, OutputEvent};

/// A log keeps its last 16 MiB, so that a reader who keeps up gets everything.
const CAPACITY: u64 = 16 << 20;
/// A longer tail moves to the file when its log is finished.
const FINISHED_TAIL_BYTES: usize = 16 << 10;

/// Its output is freed when the last clone is dropped, which never blocks.
#[derive(Clone)]
pub struct Log(Arc<Inner>);

struct Inner {
    id: u64,
    /// Where the shared file is made. Without one, all blocks stay in memory.
    spill_directory: Option<PathBuf>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        table().remove(self.id);
    }
}

impl Log {
    pub fn on_host(spill_directory: PathBuf) -> Self {
        let id = table().add(Ring::new(CAPACITY), None);
        Self(Arc::new(Inner { id, spill_directory: Some(spill_directory) }))
    }

    /// `limit` caps all logs of the session together. It is ignored if the session has other logs.
    pub fn in_session(spill_directory: PathBuf, session: Uuid, limit: u64) -> Self {
        let id = table().add(Ring::new(CAPACITY), Some((session, limit)));
        Self(Arc::new(Inner { id, spill_directory: Some(spill_directory) }))
    }

    pub fn in_memory(capacity: u64) -> Self {
        let id = table().add(Ring::new(capacity), None);
        Self(Arc::new(Inner { id, spill_directory: None }))
    }

    /// Trims the logs of `session` to `limit` bytes in all, now and as they grow.
    pub fn set_session_limit(session: Uuid, limit: u64) {
        table().set_session_limit(session, limit);
    }

    /// The offset of the oldest byte that is kept.
    pub fn start(&self) -> u64 {
        table().ring(self.0.id).start()
    }

    /// How many bytes were ever written.
    pub fn end(&self) -> u64 {
        table().ring(self.0.id).end()
    }

    /// Why output was lost that no limit would have trimmed.
    pub fn failure(&self) -> Option<String> {
        table().ring(self.0.id).failure.clone()
    }

    /// Returns the blocks that `bytes` have filled, which the caller should `spill`.
    fn append_in_memory(&self, bytes: &[u8]) -> Vec<Arc<Block>> {
        table().append(self.0.id, bytes)
    }

    /// Moves a long tail out of memory. For a log that gets no more output.
    pub async fn flush(&self) {
        let tail = table().update(self.0.id, |ring| ring.seal_tail_over(FINISHED_TAIL_BYTES));
        self.spill(tail).await;
    }

    /// Puts the log among those that are trimmed first, until it gets more output.
    pub fn finish(&self) {
        table().finish(self.0.id);
    }

    /// Moves `blocks` from memory to the shared file, if this log uses it.
    async fn spill(&self, blocks: impl IntoIterator<Item = Arc<Block>>) {
        let Some(directory) = &self.0.spill_directory else { return };
        for block in blocks {
            if let Err(error) = block.spill(directory).await {
                self.drop_before(block.range().start, &error);
            }
        }
    }

    /// A block that cannot be written stays in memory in place of all earlier ones. So the newest
    /// output can still be read, and every offset keeps its meaning.
    fn drop_before(&self, offset: u64, error: &io::Error) {
        let is_first_loss = table().update(self.0.id, |ring| {
            let is_first_loss = ring.start() < offset && ring.failure.is_none();
            if is_first_loss {
                ring.failure =
                    Some(format!("the start of the log was lost: cannot write it to disk: {error}"));
            }
            ring.trim_before(offset);
            is_first_loss
        });
        if is_first_loss {
            tracing::warn!(%error, "a log cannot be written to disk, and loses its start");
        }
    }

    /// Records `output` until it finishes.
    pub async fn record(&self, mut output: Output) {
        let mut throttle = self.throttle();
        while let Some(OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes)) = output.next().await {
            self.spill(self.append_in_memory(&bytes)).await;
            throttle.count_read().await;
        }
        self.flush().await;
        self.finish();
    }

    pub fn throttle(&self) -> Throttle {
        Throttle::new(table().throttle_lock(self.0.id))
    }

    /// As much of `range` as is kept now. Later output does not change what the reader gives.
    pub fn read(&self, range: Range<u64>) -> LogReader {
        table().ring(self.0.id).read(range)
    }
}
