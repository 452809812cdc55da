//! A client's socket, beneath any TLS. It charges for a write that waits, and fails one that the client
//! does not read.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use execd_budget::{Reservation, STREAMS};
use execd_conf::LiveSettings;
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use super::connection::{ConnectionState, STALL_CHECK_INTERVAL, STALL_TIMEOUT_UNDER_PRESSURE};

/// It holds its slot itself, so that it still counts as a WebSocket or a tunnel.
pub struct Socket {
    pub stream: TcpStream,
    pub state: Arc<ConnectionState>,
    settings: LiveSettings,
    blocked: Option<BlockedWrite>,
    _slot: Option<Reservation>,
}

struct BlockedWrite {
    /// The most that has waited. A buffer is not freed until its last byte is written.
    charge: Reservation,
    last_progress: Instant,
    next_check: Pin<Box<Sleep>>,
}

impl Socket {
    pub fn new(stream: TcpStream, slot: Option<Reservation>, settings: LiveSettings) -> Self {
        Self { stream, state: Arc::default(), settings, blocked: None, _slot: slot }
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

pub fn length(slices: &[IoSlice]) -> usize {
    slices.iter().map(|slice| slice.len()).sum()
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    /// Every writer offers all that it has buffered, so `slices` is what it holds.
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

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
