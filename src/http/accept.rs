//! Accepts connections, and still serves ping, stop and delete when there are too many.
//!
//! A connection that comes past `max_connections`, or while fds are short, is *over the limit*. It
//! has a moment to send one request, which is refused unless it is a probe or frees something.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use execd_api::paths;
use execd_budget::{CONNECTIONS, DESCRIPTORS};
use execd_conf::LiveSettings;
use hyper::{Method, Request};
use rustix::io::Errno;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::error::ApiError;
use super::socket::Socket;
use crate::reload::certificate::LiveCertificate;

/// Spare fds that are closed when fds run out. They are enough to accept some deletes and carry them out.
const RESERVED_FDS: usize = 24;
/// Past this many connections over the limit, the oldest that has sent no request is closed.
const MAX_OVER_LIMIT: usize = 256;
/// The polling interval, since no event says when fds are free again.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// `::` stands for every address, also on a kernel without IPv6.
pub async fn listen(host: IpAddr, port: u16) -> io::Result<TcpListener> {
    match TcpListener::bind((host, port)).await {
        Err(error)
            if host == Ipv6Addr::UNSPECIFIED && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await
        }
        bound => bound,
    }
}

#[derive(Clone, Copy)]
pub enum Shortage {
    Connections,
    Descriptors,
}

impl Shortage {
    pub fn refusal<B>(self, request: &Request<B>) -> Option<ApiError> {
        let method = request.method();
        let path = super::endpoints::within_sandbox(request.uri().path());
        // Every stop and every delete is a DELETE.
        if matches!(path, paths::PING | paths::READY)
            || method == Method::DELETE && !super::proxy::is_proxied(path)
        {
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
    certificate: Option<LiveCertificate>,
    settings: LiveSettings,
    /// Empty while fds are short.
    reserve: Vec<OwnedFd>,
    /// Dropping one cancels its `OverLimit::displaced`. Oldest first.
    over_limit: VecDeque<DropGuard>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, certificate: Option<LiveCertificate>, settings: LiveSettings) -> Self {
        let mut acceptor =
            Self { listener, certificate, settings, reserve: Vec::new(), over_limit: VecDeque::new() };
        acceptor.reserve_fds();
        acceptor
    }

    /// Refills an empty reserve, wholly or not at all. Returns whether it is full.
    fn reserve_fds(&mut self) -> bool {
        if self.reserve.is_empty() {
            let copies = (0..RESERVED_FDS).map(|_| self.listener.as_fd().try_clone_to_owned());
            self.reserve = copies.collect::<io::Result<_>>().unwrap_or_default();
        }
        !self.reserve.is_empty()
    }

    /// What a new connection must make its handshake with, if the port takes TLS.
    pub fn tls(&self) -> Option<Arc<ServerConfig>> {
        self.certificate.as_ref().map(|current| current.borrow().clone())
    }

    pub async fn next(&mut self) -> (Socket, Option<OverLimit>) {
        let stream = self.accept().await;
        let slot = match self.reserve_fds() {
            true => CONNECTIONS.reserve_if_room(1).ok_or(Shortage::Connections),
            false => Err(Shortage::Descriptors),
        };
        let over_limit = slot.as_ref().err().map(|&shortage| {
            let displaced = CancellationToken::new();
            if self.over_limit.len() == MAX_OVER_LIMIT {
                self.over_limit.pop_front();
            }
            self.over_limit.push_back(displaced.clone().drop_guard());
            OverLimit { shortage, displaced }
        });
        (Socket::new(stream, slot.ok(), self.settings.clone()), over_limit)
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
                // Connections over the limit get this long to send a request, and are then closed.
                tokio::time::sleep(ACCEPT_RETRY).await;
                self.over_limit.clear();
            } else {
                tracing::warn!(%error, "out of descriptors; new connections can only ping, stop and delete");
                self.reserve.clear();
            }
        }
    }
}
