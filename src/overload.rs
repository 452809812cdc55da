//! Takes in connections, and keeps a way open to ping, stop and delete when there are too many.
//!
//! A connection that comes past `max_connections`, or while descriptors are short, is *surplus*. It
//! has a moment to send one request, which is refused unless it is a ping or frees something.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use execd_actors::budget::{Counter, Reservation};
use execd_actors::{Error, LiveSettings};
use hyper::{Method, Request};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::error::ApiError;

/// Given up when descriptors run out: enough to accept some deletes and carry them out.
const RESERVED_DESCRIPTORS: usize = 24;
/// Past this, the oldest surplus connection that has sent no request gives way.
const MAX_SURPLUS: usize = 256;
/// No event says when descriptors are back.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Shortage {
    Connections(usize),
    Descriptors,
}

impl Shortage {
    pub fn refusal<B>(self, request: &Request<B>) -> Option<ApiError> {
        let (method, path) = (request.method(), request.uri().path());
        // Every stop and every delete is a DELETE.
        if path == "/ping" || method == Method::DELETE && !path.starts_with("/proxy/") {
            return None;
        }
        let cause = match self {
            Self::Connections(limit) => format!("max_connections ({limit}) is reached"),
            Self::Descriptors => "the limit on open files (RLIMIT_NOFILE) is reached".into(),
        };
        Some(Error::TooMany(format!("{cause}; close a connection or delete a session")).into())
    }
}

pub struct Surplus {
    pub shortage: Shortage,
    /// Cancelled when newer connections need its place.
    pub displaced: CancellationToken,
}

pub struct Door {
    listener: TcpListener,
    settings: LiveSettings,
    slots: Counter,
    /// Empty while descriptors are short.
    reserve: Vec<OwnedFd>,
    /// Oldest first.
    surplus: VecDeque<DropGuard>,
}

impl Door {
    pub fn new(listener: TcpListener, settings: LiveSettings) -> Self {
        let mut door = Self {
            listener,
            settings,
            slots: Counter::default(),
            reserve: Vec::new(),
            surplus: VecDeque::new(),
        };
        door.restock();
        door
    }

    /// Whether the reserve is whole. It takes all or nothing.
    fn restock(&mut self) -> bool {
        if self.reserve.is_empty() {
            let copies = (0..RESERVED_DESCRIPTORS).map(|_| self.listener.as_fd().try_clone_to_owned());
            self.reserve = copies.collect::<io::Result<_>>().unwrap_or_default();
        }
        !self.reserve.is_empty()
    }

    pub async fn next(&mut self) -> (Connection, Option<Surplus>) {
        let stream = self.accept().await;
        let limit = self.settings.get().max_connections;
        let slot = match self.restock() {
            true => self.slots.take(limit).ok_or(Shortage::Connections(limit)),
            false => Err(Shortage::Descriptors),
        };
        let surplus = slot.as_ref().err().map(|&shortage| {
            let displaced = CancellationToken::new();
            if self.surplus.len() == MAX_SURPLUS {
                self.surplus.pop_front();
            }
            self.surplus.push_back(displaced.clone().drop_guard());
            Surplus { shortage, displaced }
        });
        (Connection { stream, _slot: slot.ok() }, surplus)
    }

    async fn accept(&mut self) -> TcpStream {
        loop {
            let error = match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => error,
            };
            if !matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            } else if self.reserve.is_empty() {
                // Those that mean to send a request have this long to do it.
                tokio::time::sleep(ACCEPT_RETRY).await;
                self.surplus.clear();
            } else {
                tracing::warn!(%error, "out of descriptors; new connections can only ping, stop and delete");
                self.reserve.clear();
            }
        }
    }
}

/// It holds its slot itself, so that it still counts as a WebSocket or a tunnel.
pub struct Connection {
    pub stream: TcpStream,
    _slot: Option<Reservation>,
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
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
