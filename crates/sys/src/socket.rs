//! Sockets in an executor's network. A socket stays in the network namespace where it was made, so the
//! daemon can use one that a sandbox's init has made, without entering that namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink as protocols, socket_with};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpSocket, TcpStream};

use crate::netlink;
use crate::process::Executor;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SocketKind {
    Tcp4,
    Tcp6,
    Udp4,
    /// This and the rest are netlink sockets.
    Route,
    Netfilter,
    Diagnostics,
}

impl SocketKind {
    /// Makes a non-blocking socket in the caller's network namespace.
    pub fn open(self) -> io::Result<OwnedFd> {
        let (family, kind, protocol) = match self {
            Self::Tcp4 => (AddressFamily::INET, SocketType::STREAM, None),
            Self::Tcp6 => (AddressFamily::INET6, SocketType::STREAM, None),
            Self::Udp4 => (AddressFamily::INET, SocketType::DGRAM, None),
            Self::Route => (AddressFamily::NETLINK, SocketType::RAW, None),
            Self::Netfilter => (AddressFamily::NETLINK, SocketType::RAW, Some(protocols::NETFILTER)),
            Self::Diagnostics => (AddressFamily::NETLINK, SocketType::RAW, Some(protocols::SOCK_DIAG)),
        };
        Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
    }
}

/// Connects to whichever loopback address has a server on `port`. A failure is that of 127.0.0.1.
pub(crate) async fn connect_loopback(
    executor: &(impl Executor + ?Sized),
    port: u16,
) -> io::Result<TcpStream> {
    let connect = async |address: IpAddr| {
        let kind = if address.is_ipv4() { SocketKind::Tcp4 } else { SocketKind::Tcp6 };
        let socket = TcpSocket::from_std_stream(executor.open_socket(kind).await?.into());
        let stream = socket.connect(SocketAddr::new(address, port)).await?;
        stream.set_nodelay(true).map(|()| stream)
    };
    let refused = match connect(Ipv4Addr::LOCALHOST.into()).await {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => error,
        outcome => return outcome,
    };
    if let Ok(stream) = connect(Ipv6Addr::LOCALHOST.into()).await {
        return Ok(stream);
    }
    let diagnostics = executor.open_socket(SocketKind::Diagnostics).await;
    match diagnostics.ok().and_then(|socket| loopback_listener(&socket, port)) {
        Some(address) => connect(address.into()).await.map_err(|_| refused),
        None => Err(refused),
    }
}

/// The address in 127.0.0.0/8 at which something listens on `port`. See sock_diag(7).
fn loopback_listener(diagnostics: &OwnedFd, port: u16) -> Option<Ipv4Addr> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const IPV4_AND_TCP: [u8; 4] = [2, 6, 0, 0];
    const LISTENING: u32 = 1 << 10;
    // An `inet_diag_req_v2` that names only the source port.
    let request: [&[u8]; 4] = [&IPV4_AND_TCP, &LISTENING.to_ne_bytes(), &port.to_be_bytes(), &[0; 46]];
    let message = netlink::message(SOCK_DIAG_BY_FAMILY, netlink::DUMP, &request.concat());
    // An `inet_diag_msg` has its source port at offset 4, and its source address at 8.
    let address_in = |socket: &Vec<u8>| {
        let &[_, _, _, _, high, low, _, _, a, b, c, d] = socket.first_chunk()?;
        Some(Ipv4Addr::new(a, b, c, d)).filter(|at| at.is_loopback() && [high, low] == port.to_be_bytes())
    };
    netlink::exchange(diagnostics, &message).ok()?.iter().find_map(address_in)
}
