//! The output that one log holds. Nothing here blocks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::block::{BLOCK_BYTES, Block};
use super::reader::{LogReader, index};

pub struct Ring {
    capacity: u64,
    /// Adjacent, oldest first. The tail follows them.
    blocks: VecDeque<Arc<Block>>,
    tail: Vec<u8>,
    /// How many bytes were ever written.
    end: u64,
    pub failure: Option<String>,
}

impl Ring {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, blocks: VecDeque::new(), tail: Vec::new(), end: 0, failure: None }
    }

    /// The offset of the oldest byte that can be read.
    pub fn start(&self) -> u64 {
        self.end - self.held_bytes().min(self.capacity)
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    fn tail_start(&self) -> u64 {
        self.end - self.tail.len() as u64
    }

    /// The bytes that it stores. Whole blocks are trimmed, so this can exceed the capacity by part of one.
    pub fn held_bytes(&self) -> u64 {
        self.end - self.blocks.front().map_or(self.tail_start(), |block| block.range().start)
    }

    /// Returns the blocks that `bytes` have filled.
    pub fn append(&mut self, mut bytes: &[u8]) -> Vec<Arc<Block>> {
        let mut full = Vec::new();
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.tail.len()));
            // Growing by powers of two lands exactly on a block.
            self.tail.reserve_exact((self.tail.len() + now.len()).next_power_of_two() - self.tail.len());
            self.tail.extend_from_slice(now);
            self.end += now.len() as u64;
            full.extend(self.seal_tail_over(BLOCK_BYTES - 1));
            bytes = later;
        }
        self.trim_before(self.start());
        full
    }

    /// Makes a block of the tail, if that is longer than `length`.
    pub fn seal_tail_over(&mut self, length: usize) -> Option<Arc<Block>> {
        (self.tail.len() > length).then(|| {
            let block =
                Block::new(self.tail_start(), std::mem::take(&mut self.tail).into_boxed_slice().into());
            self.blocks.push_back(block.clone());
            block
        })
    }

    pub fn shrink_to_fit(&mut self) {
        self.tail.shrink_to_fit();
    }

    /// Drops the blocks that lie wholly before `offset`.
    pub fn trim_before(&mut self, offset: u64) {
        while let Some(block) = self.blocks.pop_front_if(|block| block.range().end <= offset) {
            block.release();
        }
    }

    /// Drops the oldest block or, if there is none, up to `excess` bytes of the tail.
    pub fn trim_oldest(&mut self, excess: u64) {
        match self.blocks.pop_front() {
            Some(block) => block.release(),
            None => self.tail = self.tail[index(excess.min(self.tail.len() as u64))..].to_vec(),
        }
        if self.blocks.is_empty() {
            self.blocks.shrink_to_fit();
        }
    }

    pub fn read(&self, range: Range<u64>) -> LogReader {
        let start = range.start.max(self.start());
        let end = range.end.min(self.end);
        if start >= end {
            return LogReader { blocks: VecDeque::new(), unread: start..start };
        }
        let first = self.blocks.partition_point(|block| block.range().end <= start);
        let mut blocks: VecDeque<_> =
            self.blocks.range(first..).take_while(|block| block.range().start < end).cloned().collect();
        let tail_start = self.tail_start();
        if end > tail_start {
            let offset = start.max(tail_start);
            let bytes = &self.tail[index(offset - tail_start)..index(end - tail_start)];
            blocks.push_back(Block::new(offset, Bytes::copy_from_slice(bytes)));
        }
        LogReader { blocks, unread: start..end }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.trim_before(self.end);
    }
}
