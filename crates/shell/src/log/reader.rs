//! Reads a range of a log, one block at a time.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::block::Block;

pub struct LogReader {
    pub(super) blocks: VecDeque<Arc<Block>>,
    pub(super) unread: Range<u64>,
}

impl LogReader {
    /// The offsets that are still to be read. The end is the cursor to go on from.
    pub fn unread(&self) -> Range<u64> {
        self.unread.clone()
    }

    /// At most 64 KiB, or `None` at the end. This is cancel safe.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let Some(block) = self.blocks.front() else { return Ok(None) };
        let bytes = block.read().await?;
        Ok(Some(self.advance(&bytes)))
    }

    /// For a log that is kept in memory. Returns the offset and all that is left of the range.
    pub fn read_from_memory(mut self) -> (u64, Vec<u8>) {
        let mut offset = self.unread.start;
        let mut all = Vec::with_capacity(index(self.unread.end - offset));
        while let Some(block) = self.blocks.front() {
            match block.bytes() {
                Some(bytes) => all.extend_from_slice(&self.advance(&bytes)),
                // It was trimmed meanwhile.
                None => {
                    offset = block.range().end.min(self.unread.end);
                    self.unread.start = offset;
                    self.blocks.pop_front();
                    all.clear();
                }
            }
        }
        (offset, all)
    }

    /// Moves past the first block, and returns the part of its `bytes` that was asked for.
    fn advance(&mut self, bytes: &Bytes) -> Bytes {
        let block = self.blocks.pop_front().expect("the bytes are the first block's").range();
        let end = block.end.min(self.unread.end);
        let start = std::mem::replace(&mut self.unread.start, end);
        bytes.slice(index(start - block.start)..index(end - block.start))
    }
}

/// For a distance within what one log keeps.
pub(super) fn index(bytes: u64) -> usize {
    usize::try_from(bytes).expect("a log keeps far less than the address space")
}
