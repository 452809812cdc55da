//! Passes chunks between threads in the same few buffers. The allocator would keep returning such
//! large ones to the kernel, and a fresh page costs more than copying into it.

use std::collections::VecDeque;

use bytes::Bytes;

#[derive(Default)]
pub struct Buffers {
    lent: VecDeque<Bytes>,
}

impl Buffers {
    /// Returns an empty buffer. It reuses the oldest one, if the reader has dropped that chunk.
    pub fn take(&mut self) -> Vec<u8> {
        let mut buffer = self.lent.pop_front_if(|chunk| chunk.is_unique()).map_or_else(Vec::new, Vec::from);
        buffer.clear();
        buffer
    }

    pub fn lend(&mut self, buffer: Vec<u8>) -> Bytes {
        let chunk = Bytes::from(buffer);
        self.lent.push_back(chunk.clone());
        chunk
    }

    pub fn copy_of(&mut self, bytes: Bytes) -> Bytes {
        let mut buffer = self.take();
        buffer.extend_from_slice(&bytes);
        self.lend(buffer)
    }
}
