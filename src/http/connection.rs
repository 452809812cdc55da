//! A client's socket. It charges the budgets for the buffers that hyper or a WebSocket holds for it,
//! and fails a write that the client does not read.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use execd_api::{ErrorBody, ErrorCode};
use execd_budget::{BODIES, Reservation, STREAMS};
use execd_conf::LiveSettings;
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, timeout};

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

/// It holds its slot itself, so that it still counts as a WebSocket or a tunnel.
pub struct Connection {
    pub stream: TcpStream,
    pub state: Arc<ConnectionState>,
    settings: LiveSettings,
    /// For the read buffer beyond `MIN_READ_BYTES`. hyper keeps that buffer until the connection closes.
    read_buffer: Reservation,
    blocked: Option<BlockedWrite>,
    _slot: Option<Reservation>,
}

struct BlockedWrite {
    /// The most that has waited. A buffer is not freed until its last byte is written.
    charge: Reservation,
    last_progress: Instant,
    next_check: Pin<Box<Sleep>>,
}

impl Connection {
    pub fn new(stream: TcpStream, slot: Option<Reservation>, settings: LiveSettings) -> Self {
        let read_buffer = BODIES.charge(0);
        Self { stream, state: Arc::default(), settings, read_buffer, blocked: None, _slot: slot }
    }

    /// Sends a 408 or 429 for a request that hyper has not parsed, and so will not answer.
    pub fn refuse(&self, status: &str, message: &str) {
        let body =
            ErrorBody { code: ErrorCode::LimitExceeded, message: message.into(), conflicts: Vec::new() };
        let body = serde_json::to_string(&body).expect("it is plain data");
        let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-type: application/json");
        let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let _ = self.stream.try_write(reply.as_bytes());
    }

    /// Discards what the client still sends. Closing a socket with unread input resets it, and a client
    /// that writes its whole request first would then never read the reply.
    pub async fn drain(mut self) {
        self.read_buffer.shrink_to(0);
        let _ = self.stream.shutdown().await;
        let discard = async {
            let mut total = 0;
            while total < DRAIN_MAX_BYTES
                && matches!(timeout(DRAIN_IDLE_TIMEOUT, self.stream.readable()).await, Ok(Ok(())))
            {
                tokio::task::consume_budget().await;
                let read = self.stream.try_read(&mut [0; 32 << 10]);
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

    fn poll_blocked(&mut self, context: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let blocked = self.blocked.get_or_insert_with(|| BlockedWrite {
            charge: STREAMS.charge(0),
            last_progress: Instant::now(),
            next_check: Box::pin(sleep(STALL_CHECK_INTERVAL)),
        });
        let amount = blocked.charge.amount().max(length(slices) as u64);
        blocked.charge.resize(amount);
        loop {
            ready!(blocked.next_check.as_mut().poll(context));
            // The kernel reports a socket as writable only when a third of its buffer is free. A write
            // succeeds much sooner, which tells a slow reader from one that has stopped.
            match rustix::io::writev(&self.stream, slices) {
                Err(Errno::AGAIN) => {}
                written => return Poll::Ready(Ok(written?)),
            }
            let stalled = blocked.last_progress.elapsed();
            let timed_out =
                !self.state.may_stall.load(Relaxed) && stalled >= self.settings.get().stall_timeout.0;
            if timed_out || stalled >= STALL_TIMEOUT_UNDER_PRESSURE && STREAMS.is_under_pressure() {
                let setting = if timed_out { "stall_timeout" } else { STREAMS.setting };
                tracing::info!(setting, "a client stopped reading, and its connection was cut");
                if !timed_out {
                    // Memory is short, and a reset also frees what the kernel holds for this socket.
                    let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
                }
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            blocked.next_check.as_mut().reset(Instant::now() + STALL_CHECK_INTERVAL);
        }
    }
}

fn length(slices: &[IoSlice]) -> usize {
    slices.iter().map(|slice| slice.len()).sum()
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
            self.refuse("429 Too Many Requests", &BODIES.refuse().to_string());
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
        let written = match Pin::new(&mut self.stream).poll_write_vectored(context, slices) {
            Poll::Ready(written) => written?,
            Poll::Pending => ready!(self.poll_blocked(context, slices))?,
        };
        self.blocked.take_if(|_| written == length(slices));
        if let Some(blocked) = &mut self.blocked {
            blocked.last_progress = Instant::now();
        }
        Poll::Ready(Ok(written))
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
