//! A client's connection, as hyper or a WebSocket sees it. It charges the budgets for their buffers.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use execd_api::{ErrorBody, ErrorCode};
use execd_budget::{BODIES, Reservation, STREAMS};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::socket::{Socket, length};

/// Takes the place of `stall_timeout` while others need the memory that a stalled transfer holds.
pub const STALL_TIMEOUT_UNDER_PRESSURE: Duration = Duration::from_secs(3);
/// How often a stalled transfer is looked at.
pub const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Any connection may read this much at once. hyper doubles its buffer when a read fills it, so this
/// is one byte short of a power of two.
pub const MIN_READ_BYTES: usize = (16 << 10) - 1;
/// hyper's own limit on its read buffer, and so on a request's headers.
const MAX_READ_BYTES: usize = 408 << 10;

/// Bounds on discarding the rest of a request that was refused.
const DRAIN_MAX_BYTES: usize = 1 << 30;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The first byte of a TLS handshake. No HTTP request begins with it.
const TLS_HANDSHAKE_RECORD: u8 = 22;

/// What the socket and the request in progress tell each other.
#[derive(Default)]
pub struct ConnectionState {
    /// Unset while hyper waits for a request's headers, all of which it keeps in its buffer.
    pub in_request: AtomicBool,
    pub header_bytes: AtomicUsize,
    /// Whether the client may still be sending a request that has been answered.
    pub must_drain: AtomicBool,
    /// Whether the reply is exempt from `stall_timeout`.
    pub may_stall: AtomicBool,
    /// Bytes of the reply that hyper has taken since it last emptied its buffer.
    pub unflushed_bytes: AtomicUsize,
    /// Whether the reply must be polled again once hyper has emptied its buffer.
    pub awaits_flush: AtomicBool,
}

pub struct Connection {
    stream: Either<Socket, Box<TlsStream<Socket>>>,
    pub state: Arc<ConnectionState>,
    /// For the read buffer beyond `MIN_READ_BYTES`. hyper keeps that buffer until the connection closes.
    read_buffer: Reservation,
    /// For what waits to be encrypted. The socket charges only for what it is offered.
    unencrypted: Option<Reservation>,
}

impl Connection {
    pub fn plain(socket: Socket) -> Self {
        Self::new(socket.state.clone(), Either::Left(socket))
    }

    /// Makes the TLS handshake. The caller sets the timeout.
    pub async fn secure(socket: Socket, config: Arc<ServerConfig>) -> io::Result<Self> {
        let mut first = [0];
        if socket.stream.peek(&mut first).await? == 1 && first != [TLS_HANDSHAKE_RECORD] {
            let message = "this port takes only TLS; use https://";
            let mut connection = Self::plain(socket);
            connection.refuse("400 Bad Request", ErrorCode::InvalidRequestBody, message);
            connection.drain().await;
            return Err(io::Error::other(message));
        }
        let state = socket.state.clone();
        Ok(Self::new(state, Either::Right(Box::new(TlsAcceptor::from(config).accept(socket).await?))))
    }

    fn new(state: Arc<ConnectionState>, stream: Either<Socket, Box<TlsStream<Socket>>>) -> Self {
        Self { stream, state, read_buffer: BODIES.charge(0), unencrypted: None }
    }

    /// Answers a request that hyper has not parsed, and so will not answer. It does not wait for room.
    pub fn refuse(&mut self, status: &str, code: ErrorCode, message: &str) {
        let body = ErrorBody { code, message: message.into(), conflicts: Vec::new() };
        let body = serde_json::to_string(&body).expect("it is plain data");
        let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-type: application/json");
        let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let _ =
            Pin::new(&mut self.stream).poll_write(&mut Context::from_waker(Waker::noop()), reply.as_bytes());
    }

    /// Discards what the client still sends. Closing a socket with unread input resets it, and a client
    /// that writes its whole request first would then never read the reply.
    pub async fn drain(mut self) {
        self.read_buffer.shrink_to(0);
        let discard = async {
            let _ = self.stream.shutdown().await;
            let stream = match &self.stream {
                Either::Left(socket) => &socket.stream,
                Either::Right(tls) => &tls.get_ref().0.stream,
            };
            let mut total = 0;
            while total < DRAIN_MAX_BYTES
                && matches!(timeout(DRAIN_IDLE_TIMEOUT, stream.readable()).await, Ok(Ok(())))
            {
                tokio::task::consume_budget().await;
                let read = stream.try_read(&mut [0; 32 << 10]);
                match read {
                    Ok(count @ 1..) => total += count,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    _ => return,
                }
            }
        };
        let _ = timeout(DRAIN_TIMEOUT, discard).await;
    }

    fn read_limit(&self) -> usize {
        MIN_READ_BYTES + usize::try_from(self.read_buffer.amount()).expect("it is under a megabyte")
    }

    /// Doubles the read limit, unless that would take `BODIES` past `ceiling`.
    fn raise_read_limit(&mut self, ceiling: u64) -> bool {
        let more = BODIES.reserve_if_below(self.read_limit() as u64 + 1, ceiling);
        more.map(|more| self.read_buffer.merge(more)).is_some()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.read_limit() >= MAX_READ_BYTES {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        let in_headers = !self.state.in_request.load(Relaxed);
        let buffered = if in_headers { self.state.header_bytes.load(Relaxed) } else { 0 };
        // Headers may take half of the budget, so that they cannot lock out bodies.
        if buffered >= self.read_limit() && !self.raise_read_limit(BODIES.limit() / 2) {
            self.refuse("429 Too Many Requests", ErrorCode::LimitExceeded, &BODIES.refuse().to_string());
            self.state.must_drain.store(true, Relaxed);
            return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
        }
        let room = self.read_limit() - buffered;
        let before = buffer.filled().len();
        if buffer.remaining() <= room {
            ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        } else {
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(room));
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
            let count = part.filled().len();
            buffer.advance(count);
        }
        let count = buffer.filled().len() - before;
        if in_headers {
            self.state.header_bytes.fetch_add(count, Relaxed);
        } else if count == room {
            // Larger reads are only faster, so they get only memory that is plentiful.
            self.raise_read_limit(BODIES.limit() / 4);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    /// hyper and the WebSocket library offer all that they have buffered, so `slices` is what they hold.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices)?;
        if matches!(self.stream, Either::Right(_)) {
            let offered = length(slices);
            if written == Poll::Ready(offered) {
                self.unencrypted = None;
            } else {
                let charge = self.unencrypted.get_or_insert_with(|| STREAMS.charge(0));
                charge.resize(charge.amount().max(offered as u64));
            }
        }
        written.map(Ok)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// hyper calls this only when its own buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.state.unflushed_bytes.store(0, Relaxed);
        if self.state.awaits_flush.swap(false, Relaxed) {
            context.waker().wake_by_ref();
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
