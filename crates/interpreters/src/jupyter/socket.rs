//! The client's end of a WebSocket, which yields a message in pieces as they arrive.
//!
//! A kernel sends all that a cell printed at once as one frame, of any size. `tungstenite`'s own
//! reader would hold the whole of it, so only its frame codec is used.

use std::future::poll_fn;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use execd_http_client::Stream;
use tokio::io::AsyncWrite;
use tokio_util::io::{poll_read_buf, poll_write_buf};
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};

const READ_BYTES: usize = 64 << 10;
const MAX_CONTROL_BYTES: u64 = 125;
/// Jupyter hangs up when its pings go unanswered, and they can be stuck behind a lot of output.
const HEARTBEAT: Duration = Duration::from_secs(10);

pub struct Socket {
    stream: Stream,
    incoming: BytesMut,
    outgoing: BytesMut,
    /// How much of the current data frame is yet to come.
    remaining: u64,
    frame_is_last: bool,
    message_is_text: bool,
    last_pong: Instant,
}

/// Part of a text message.
pub struct Piece {
    pub bytes: Bytes,
    pub is_last: bool,
}

impl Socket {
    /// `early` is what arrived together with the handshake.
    pub fn new(stream: Stream, early: &[u8]) -> Self {
        Self {
            stream,
            incoming: early.into(),
            outgoing: BytesMut::new(),
            remaining: 0,
            frame_is_last: false,
            message_is_text: false,
            last_pong: Instant::now(),
        }
    }

    /// The message leaves while `next` is awaited.
    pub fn queue(&mut self, text: String) {
        self.queue_frame(Frame::message(text, OpCode::Data(Data::Text), true));
    }

    fn queue_frame(&mut self, mut frame: Frame) {
        frame.header_mut().mask = Some(fastrand::u32(..).to_ne_bytes());
        frame.format(&mut (&mut self.outgoing).writer()).expect("memory takes any write");
    }

    fn pong(&mut self, payload: Bytes) {
        self.last_pong = Instant::now();
        self.queue_frame(Frame::pong(payload));
    }

    /// Safe to cancel. Binary messages, which only widgets send, are skipped.
    pub async fn next(&mut self) -> io::Result<Piece> {
        loop {
            if let Some(piece) = self.buffered_piece()? {
                return Ok(piece);
            }
            if self.last_pong.elapsed() > HEARTBEAT {
                self.pong(Bytes::new());
            }
            self.incoming.reserve(READ_BYTES / 4);
            let read = poll_fn(|context| {
                // What cannot be sent yet must not hold up reading.
                let _ = self.poll_send(context)?;
                poll_read_buf(
                    Pin::new(&mut self.stream),
                    context,
                    &mut (&mut self.incoming).limit(READ_BYTES),
                )
            });
            if read.await? == 0 {
                return Err(closed(b""));
            }
            // Jupyter leaves Nagle's algorithm on, so each of its messages waits for our
            // acknowledgement of the one before. A delayed one costs every cell 40 ms.
            self.stream.socket().set_quickack(true)?;
        }
    }

    fn poll_send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.outgoing.is_empty() {
            if ready!(poll_write_buf(Pin::new(&mut self.stream), context, &mut self.outgoing))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        // This frees the room of a large cell.
        self.outgoing = BytesMut::new();
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn buffered_piece(&mut self) -> io::Result<Option<Piece>> {
        loop {
            if self.remaining == 0 && !self.begin_data_frame()? {
                return Ok(None);
            }
            let length = self.incoming.len().min(self.remaining.try_into().unwrap_or(usize::MAX));
            if length == 0 && self.remaining > 0 {
                return Ok(None);
            }
            self.remaining -= length as u64;
            let bytes = self.incoming.split_to(length).freeze();
            if self.message_is_text {
                return Ok(Some(Piece { bytes, is_last: self.frame_is_last && self.remaining == 0 }));
            }
        }
    }

    /// Deals with control frames, and says whether the header of a data frame has come.
    fn begin_data_frame(&mut self) -> io::Result<bool> {
        loop {
            let mut cursor = Cursor::new(&self.incoming[..]);
            let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(io::Error::other)? else {
                return Ok(false);
            };
            let unread = cursor.remaining();
            let header_bytes = self.incoming.len() - unread;
            match header.opcode {
                OpCode::Data(kind) => {
                    self.incoming.advance(header_bytes);
                    self.remaining = length;
                    self.frame_is_last = header.is_final;
                    if kind != Data::Continue {
                        self.message_is_text = kind == Data::Text;
                    }
                    return Ok(true);
                }
                OpCode::Control(_) if length > MAX_CONTROL_BYTES => {
                    return Err(io::Error::other("a control frame is too long"));
                }
                OpCode::Control(_) if length > unread as u64 => return Ok(false),
                OpCode::Control(kind) => {
                    self.incoming.advance(header_bytes);
                    let payload = self.incoming.split_to(length.try_into().map_err(io::Error::other)?);
                    match kind {
                        Control::Ping => self.pong(payload.freeze()),
                        // The reason follows a two-byte code.
                        Control::Close => return Err(closed(payload.get(2..).unwrap_or_default())),
                        _ => {}
                    }
                }
            }
        }
    }
}

fn closed(reason: &[u8]) -> io::Error {
    io::Error::other(match String::from_utf8_lossy(reason).as_ref() {
        "" => "Jupyter closed it".into(),
        reason => format!("Jupyter closed it: {reason}"),
    })
}
