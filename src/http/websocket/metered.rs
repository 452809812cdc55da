//! Charges `BODIES` for the messages that a WebSocket receives. The library gathers each one whole,
//! and keeps a buffer of the largest size until the socket closes.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use execd_budget::{BODIES, Reservation};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

/// A message up to this size costs less than its connection does.
const FREE_MESSAGE_BYTES: u64 = 16 << 10;

/// A read fails with `OutOfMemory` when a message begins for which there is no room.
pub struct Metered {
    io: TokioIo<Upgraded>,
    max_message_bytes: u64,
    /// The start of a frame header.
    header: Vec<u8>,
    payload_left: u64,
    message_bytes: u64,
    charge: Reservation,
}

impl Metered {
    pub fn new(connection: Upgraded, max_message_bytes: u64) -> Self {
        Self {
            io: TokioIo::new(connection),
            max_message_bytes,
            header: Vec::new(),
            payload_left: 0,
            message_bytes: 0,
            charge: BODIES.charge(0),
        }
    }

    fn follow_frames(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            let skipped = bytes.len().min(self.payload_left.try_into().unwrap_or(usize::MAX));
            self.payload_left -= skipped as u64;
            let Some((byte, rest)) = bytes[skipped..].split_first() else { return Ok(()) };
            bytes = rest;
            self.header.push(*byte);
            match FrameHeader::parse(&mut Cursor::new(&self.header)) {
                Ok(None) => continue,
                Ok(Some((header, length))) => self.begin_frame(header.opcode, length)?,
                // The library will meet the same error, and close the socket.
                Err(_) => self.payload_left = u64::MAX,
            }
            self.header.clear();
        }
    }

    fn begin_frame(&mut self, opcode: OpCode, length: u64) -> io::Result<()> {
        self.payload_left = length;
        if let OpCode::Data(kind) = opcode {
            let earlier = if kind == Data::Continue { self.message_bytes } else { 0 };
            self.message_bytes = earlier.saturating_add(length);
        }
        // The library refuses a larger frame when it sees its header.
        if length > self.max_message_bytes {
            return Ok(());
        }
        let needed = self.message_bytes.max(length);
        if needed > FREE_MESSAGE_BYTES.max(self.charge.amount()) {
            // Buffers that are kept may take half of the budget, but one message must fit in any.
            let ceiling = (BODIES.limit() / 2).saturating_add(needed.saturating_sub(BODIES.limit() / 4));
            let more = BODIES.reserve_if_below(needed - self.charge.amount(), ceiling);
            let Some(more) = more else {
                // Whatever follows is only discarded.
                self.payload_left = u64::MAX;
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, BODIES.refuse()));
            };
            self.charge.merge(more);
        }
        Ok(())
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(context, buffer))?;
        let followed = self.follow_frames(&buffer.filled()[before..]);
        // A read that fails must give no bytes.
        Poll::Ready(followed.inspect_err(|_| buffer.set_filled(before)))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
