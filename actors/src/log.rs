//! A background run's output, read by byte offset.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use tempfile::SpooledTempFile;
use tokio::task::spawn_blocking;

use crate::{Output, OutputEvent};

/// A log keeps its last 16 MiB, so that a reader who keeps up gets everything.
const CAPACITY: u64 = 16 << 20;
/// A longer log moves to a nameless file.
const IN_MEMORY_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Log(Arc<Mutex<Ring>>);

struct Ring {
    file: SpooledTempFile,
    /// How many bytes were ever written.
    end: u64,
}

impl Log {
    pub fn new(spill_directory: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(Ring {
            file: SpooledTempFile::new_in(IN_MEMORY_BYTES, spill_directory),
            end: 0,
        })))
    }

    async fn with_ring<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Ring) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let ring = self.0.clone();
        spawn_blocking(move || work(&mut ring.lock().unwrap_or_else(PoisonError::into_inner))).await?
    }

    pub async fn append(&self, bytes: Bytes) -> io::Result<()> {
        // While it fits in memory, nothing can block.
        if let Ok(mut ring) = self.0.try_lock()
            && ring.end + bytes.len() as u64 <= IN_MEMORY_BYTES as u64
        {
            return ring.append(&bytes);
        }
        self.with_ring(move |ring| ring.append(&bytes)).await
    }

    /// The offset of the first byte that a log of this length still has.
    pub fn oldest_kept(length: u64) -> u64 {
        length.saturating_sub(CAPACITY)
    }

    /// Records `output` until it finishes.
    pub async fn record(&self, mut output: Output) {
        let mut warned = false;
        while let Some(OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes)) = output.next().await {
            if let Err(error) = self.append(bytes).await
                && !std::mem::replace(&mut warned, true)
            {
                tracing::warn!(%error, "a background run's output is being lost");
            }
        }
    }

    /// The bytes from `cursor`, or from the oldest that is kept, and the cursor to go on from.
    pub async fn read(&self, cursor: u64) -> io::Result<(Bytes, u64)> {
        self.read_at_most(cursor, CAPACITY).await
    }

    pub async fn read_at_most(&self, cursor: u64, limit: u64) -> io::Result<(Bytes, u64)> {
        self.with_ring(move |ring| ring.read(cursor, limit)).await
    }
}

impl Ring {
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let position = self.file.seek(SeekFrom::Start(self.end % CAPACITY))?;
            let (now, later) =
                bytes.split_at(bytes.len().min((CAPACITY - position).try_into().unwrap_or(usize::MAX)));
            self.file.write_all(now)?;
            self.end += now.len() as u64;
            bytes = later;
        }
        Ok(())
    }

    fn read(&mut self, cursor: u64, limit: u64) -> io::Result<(Bytes, u64)> {
        let mut cursor = cursor.max(Log::oldest_kept(self.end));
        let end = self.end.min(cursor.saturating_add(limit));
        let mut bytes = Vec::new();
        while cursor < end {
            let position = self.file.seek(SeekFrom::Start(cursor % CAPACITY))?;
            let length = (end - cursor).min(CAPACITY - position);
            (&mut self.file).take(length).read_to_end(&mut bytes)?;
            cursor += length;
        }
        Ok((bytes.into(), cursor))
    }
}
