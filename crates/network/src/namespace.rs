//! Sets up a sandbox's network namespace from outside, through sockets that its init has made.
//!
//! The daemon is root, or it owns the user namespace that the sandbox lies in. Either way it has the
//! capabilities for this, so init needs none of them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use execd_sys::netlink::{self, CREATE, attribute, message};
use execd_sys::process::Executor;
use execd_sys::socket::SocketKind;
use execd_sys::{IoContext, is_out_of_fds};
use rustix::io::Errno;
use rustix::net::sockopt::{set_ipv6_v6only, set_tcp_keepidle};
use tokio::net::{TcpListener, TcpSocket, UdpSocket};
use tokio::task::spawn_blocking;

use crate::nftables;

/// What a session's `resolv.conf` names. RFC 7335 sets this and `OWN_IPV4` aside for use inside one host.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
const OWN_IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// Programs prefer IPv4 while their only IPv6 address is a unique local one, as this is.
const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd65, 0x7865, 0x6364, 0, 0, 0, 0, 2);
/// Above the ephemeral range, and fixed so that it never takes a server's port by chance.
pub const RELAY_PORT: u16 = 61053;

const BACKLOG: u32 = 1024;
/// A client that has closed its socket looks like one that has only stopped sending, until it is probed.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);

const RTM_NEWADDR: u16 = 20;
const RTM_NEWROUTE: u16 = 24;
pub const RTM_GETROUTE: u16 = 26;
pub const RTN_UNICAST: u8 = 1;
const RTN_LOCAL: u8 = 2;

/// Where a sandbox's outgoing connections and DNS queries arrive. They wait there until it is given to a
/// `Network`, so a sandbox can be made before its policy is known.
pub struct RelaySockets {
    pub(crate) connections: TcpListener,
    pub(crate) queries: UdpSocket,
}

impl RelaySockets {
    /// `sandbox` must have a network namespace of its own, in which the loopback is up.
    pub async fn open(sandbox: &dyn Executor) -> io::Result<Self> {
        let (route, netfilter, queries, connections) = tokio::try_join!(
            sandbox.open_socket(SocketKind::Route),
            async { sandbox.open_socket(SocketKind::Netfilter).await.context("reach nftables") },
            sandbox.open_socket(SocketKind::Udp4),
            listen(sandbox, RELAY_PORT),
        )?;
        // The kernel may have to load modules, or wait for its lock on all routes.
        spawn_blocking(move || redirect_traffic(&route, &netfilter)).await??;
        // A reply must come from the address to which its query was redirected.
        rustix::net::bind(&queries, &SocketAddr::from((Ipv4Addr::LOCALHOST, RELAY_PORT)))?;
        Ok(Self { connections, queries: UdpSocket::from_std(queries.into())? })
    }
}

/// Listens at `port` of all the sandbox's addresses, with one socket for both families.
pub async fn listen(sandbox: &dyn Executor, port: u16) -> io::Result<TcpListener> {
    let (socket, any) = match sandbox.open_socket(SocketKind::Tcp6).await {
        Ok(socket) => {
            set_ipv6_v6only(&socket, false)?;
            (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED))
        }
        Err(error) if is_out_of_fds(&error) => return Err(error),
        // The kernel has no IPv6.
        Err(_) => (sandbox.open_socket(SocketKind::Tcp4).await?, Ipv4Addr::UNSPECIFIED.into()),
    };
    // Accepted sockets inherit these options.
    let socket = TcpSocket::from_std_stream(socket.into());
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::new(any, port))?;
    socket.listen(BACKLOG)
}

fn redirect_traffic(route: &OwnedFd, netfilter: &OwnedFd) -> io::Result<()> {
    add_default_route(route, OWN_IPV4.into()).context("add an address and a route")?;
    let lacks_ipv6 =
        |error: &io::Error| matches!(Errno::from_io_error(error), Some(Errno::ACCESS | Errno::OPNOTSUPP));
    let own_addresses: &[IpAddr] = match add_default_route(route, OWN_IPV6.into()) {
        Err(error) if lacks_ipv6(&error) => &[OWN_IPV4.into()],
        added => {
            added.context("add an IPv6 address and route")?;
            &[OWN_IPV4.into(), OWN_IPV6.into()]
        }
    };
    let added = netlink::exchange(netfilter, &nftables::batch(own_addresses, RELAY_PORT));
    added.map(drop).context("add a redirect, which needs the modules nf_tables, nft_chain_nat and nft_redir")
}

/// Gives the loopback `address`, and routes everything through it, so that packets reach the redirect.
/// See rtnetlink(7).
fn add_default_route(route: &OwnedFd, address: IpAddr) -> io::Result<()> {
    const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();
    const IFA_LOCAL: u16 = 2;
    const IFA_F_NODAD: u8 = 2;
    const RTA_OIF: u16 = 4;
    const RTA_PREFSRC: u16 = 7;
    const MAIN_TABLE: u8 = 254;
    const STATIC: u8 = 4;
    const LINK_SCOPE: u8 = 253;
    let (family, octets) = family_and_octets(address);
    let (prefix_bits, flags, kind, source) = match address {
        IpAddr::V4(_) => (32, 0, RTN_UNICAST, attribute(RTA_PREFSRC, &octets)),
        // The kernel turns any other IPv6 route through the loopback into one that rejects.
        IpAddr::V6(_) => (128, IFA_F_NODAD, RTN_LOCAL, Vec::new()),
    };
    let new_address = [&[family, prefix_bits, flags, 0][..], &LOOPBACK_INDEX, &attribute(IFA_LOCAL, &octets)];
    let header = [family, 0, 0, 0, MAIN_TABLE, STATIC, LINK_SCOPE, kind, 0, 0, 0, 0];
    let new_route = [&header[..], &attribute(RTA_OIF, &LOOPBACK_INDEX), &source];
    let messages = [
        message(RTM_NEWADDR, CREATE, &new_address.concat()),
        message(RTM_NEWROUTE, CREATE, &new_route.concat()),
    ];
    netlink::exchange(route, &messages.concat()).map(drop)
}

/// The address as netlink takes it.
pub fn family_and_octets(address: IpAddr) -> (u8, Vec<u8>) {
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    match address {
        IpAddr::V4(address) => (AF_INET, address.octets().into()),
        IpAddr::V6(address) => (AF_INET6, address.octets().into()),
    }
}
