//! Takes in connections, and keeps a way open to ping, stop and delete when there are too many.
//!
//! A connection that comes past `max_connections`, or while descriptors are short, is *surplus*. It
//! has a moment to send one request, which is refused unless it is a ping or frees something.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use execd_budget::{CONNECTIONS, DESCRIPTORS};
use execd_conf::LiveSettings;
use hyper::{Method, Request};
use rustix::io::Errno;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::connection::Connection;
use super::error::ApiError;

/// Given up when descriptors run out: enough to accept some deletes and carry them out.
const RESERVED_DESCRIPTORS: usize = 24;
/// Past this, the oldest surplus connection that has sent no request gives way.
const MAX_SURPLUS: usize = 256;
/// No event says when descriptors are back.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Shortage {
    Connections,
    Descriptors,
}

impl Shortage {
    pub fn refusal<B>(self, request: &Request<B>) -> Option<ApiError> {
        let (method, path) = (request.method(), request.uri().path());
        // Every stop and every delete is a DELETE.
        if path == "/ping" || method == Method::DELETE && !path.starts_with("/proxy/") {
            return None;
        }
        let budget = match self {
            Self::Connections => &CONNECTIONS,
            Self::Descriptors => &DESCRIPTORS,
        };
        Some(budget.refuse().into())
    }
}

pub struct OverLimit {
    pub shortage: Shortage,
    /// Cancelled when newer connections need its place.
    pub displaced: CancellationToken,
}

pub struct Acceptor {
    listener: TcpListener,
    settings: LiveSettings,
    /// Empty while descriptors are short.
    reserve: Vec<OwnedFd>,
    /// Oldest first.
    surplus: VecDeque<DropGuard>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, settings: LiveSettings) -> Self {
        let mut acceptor = Self { listener, settings, reserve: Vec::new(), surplus: VecDeque::new() };
        acceptor.reserve_fds();
        acceptor
    }

    /// Whether the reserve is whole. It takes all or nothing.
    fn reserve_fds(&mut self) -> bool {
        if self.reserve.is_empty() {
            let copies = (0..RESERVED_DESCRIPTORS).map(|_| self.listener.as_fd().try_clone_to_owned());
            self.reserve = copies.collect::<io::Result<_>>().unwrap_or_default();
        }
        !self.reserve.is_empty()
    }

    pub async fn next(&mut self) -> (Connection, Option<OverLimit>) {
        let stream = self.accept().await;
        let slot = match self.reserve_fds() {
            true => CONNECTIONS.reserve_if_room(1).ok_or(Shortage::Connections),
            false => Err(Shortage::Descriptors),
        };
        let surplus = slot.as_ref().err().map(|&shortage| {
            let displaced = CancellationToken::new();
            if self.surplus.len() == MAX_SURPLUS {
                self.surplus.pop_front();
            }
            self.surplus.push_back(displaced.clone().drop_guard());
            OverLimit { shortage, displaced }
        });
        (Connection::new(stream, slot.ok(), self.settings.clone()), surplus)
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
