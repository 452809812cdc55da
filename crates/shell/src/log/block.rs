//! A piece of a log that no longer changes. The log shares it with its readers.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use execd_budget::{Reservation, STREAMS};
use parking_lot::{Mutex, MutexGuard};

use super::file::FileSlot;

pub const BLOCK_BYTES: usize = 64 << 10;

pub struct Block {
    range: Range<u64>,
    state: Mutex<State>,
}

struct State {
    /// `None` once it is trimmed, unless it is kept for a reader.
    data: Option<Data>,
    kept_for_readers: Option<Reservation>,
}

#[derive(Clone)]
enum Data {
    Memory(Bytes),
    File(Arc<FileSlot>),
}

impl Block {
    pub fn new(offset: u64, bytes: Bytes) -> Arc<Self> {
        let range = offset..offset + bytes.len() as u64;
        let state = State { data: Some(Data::Memory(bytes)), kept_for_readers: None };
        Arc::new(Self { range, state: Mutex::new(state) })
    }

    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Moves it from memory to the shared file.
    pub async fn spill(&self, directory: &Path) -> io::Result<()> {
        let Some(Data::Memory(bytes)) = self.state().data.clone() else { return Ok(()) };
        let slot = FileSlot::write(directory.into(), bytes).await?;
        if let Some(data) = &mut self.state().data {
            *data = Data::File(Arc::new(slot));
        }
        Ok(())
    }

    pub async fn read(&self) -> io::Result<Bytes> {
        let data = self.state().data.clone();
        match data {
            Some(Data::Memory(bytes)) => Ok(bytes),
            Some(Data::File(slot)) => slot.read().await,
            None => Err(io::Error::other("the reader fell behind the output that is kept")),
        }
    }

    /// `None` unless it is in memory.
    pub fn bytes(&self) -> Option<Bytes> {
        match &self.state().data {
            Some(Data::Memory(bytes)) => Some(bytes.clone()),
            _ => None,
        }
    }

    /// Called when the log trims this block. If a reader still needs it, it counts against `STREAMS`.
    /// Such blocks get only half of that budget, so that stalled readers cannot lock out new streams.
    pub fn release(self: Arc<Self>) {
        if Arc::strong_count(&self) == 1 {
            return;
        }
        let length = self.range.end - self.range.start;
        let mut state = self.state();
        if STREAMS.used() + length <= STREAMS.limit() / 2 {
            state.kept_for_readers = Some(STREAMS.charge(length));
        } else {
            state.data = None;
        }
    }
}
