//! Tells whether a TCP connection to the daemon may come from inside a session.
//!
//! A workload can hide an fd from any search of its processes, for instance by leaving it
//! in transit on a Unix socket. So a local peer is suspect until something clears it: a uid that
//! no session has had, a cgroup that no session is in, or a process outside the sandboxes that
//! holds its socket. See sock_diag(7).

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{fs, io};

use execd_sys::fs::may_mount;
use execd_sys::process::{SubordinateIds, own_ids};
use execd_sys::{IoContext, netlink};
use parking_lot::RwLock;
use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;

use crate::cgroup::Cgroups;

pub struct Peers {
    cgroups: Arc<Cgroups>,
    /// The host uids of all sessions that have shared the daemon's network.
    uids: RwLock<HashSet<u32>>,
    /// Set once one of them could take every uid that a container has.
    watches_every_uid: AtomicBool,
    /// The daemon's cgroups at its start, which its sandboxes inherit.
    membership: Option<String>,
    /// The process that was last found holding a socket. It is the likeliest to be next.
    last_client: AtomicU32,
    support: Result<(), String>,
}

fn membership() -> Option<String> {
    fs::read_to_string("/proc/self/cgroup").ok()
}

impl Peers {
    /// This blocks.
    pub fn new(cgroups: Arc<Cgroups>) -> Self {
        let support =
            probe().context("tell a session's connections from others").map_err(|error| error.to_string());
        Self {
            cgroups,
            uids: RwLock::default(),
            watches_every_uid: AtomicBool::new(false),
            membership: membership(),
            last_client: AtomicU32::new(0),
            support,
        }
    }

    /// Whether the kernel can identify peers. If it cannot, every peer is let in.
    pub fn support(&self) -> &Result<(), String> {
        &self.support
    }

    /// Call this before a session that shares the network runs anything.
    pub fn watch_uid(&self, uid: u32) {
        self.uids.write().insert(uid);
    }

    /// As `watch_uid`, for a session whose processes can change their uid.
    pub fn watch_every_uid(&self) {
        self.watches_every_uid.store(true, Ordering::SeqCst);
    }

    /// False while `may_be_session` would say no to every peer.
    pub fn is_watching(&self) -> bool {
        self.support.is_ok()
            && (self.watches_every_uid.load(Ordering::SeqCst) || !self.uids.read().is_empty())
    }

    /// Judges the connection between `own` and `peer`. This blocks.
    pub fn may_be_session(&self, own: SocketAddr, peer: SocketAddr) -> bool {
        let socket = match look_up(peer, own) {
            Ok(Some(socket)) => socket,
            // A peer can close while its request is still waiting to be read.
            Ok(None) | Err(_) => return is_local(peer.ip().to_canonical()),
        };
        let has_session_uid = || {
            self.watches_every_uid.load(Ordering::SeqCst) && container_may_take(socket.uid)
                || self.uids.read().contains(&socket.uid)
        };
        let is_in_foreign_cgroup = || {
            let ours = look_up(own, peer).ok().flatten().and_then(|ours| ours.cgroup);
            let differ = ours
                .zip(socket.cgroup)
                .is_some_and(|(ours, theirs)| ours != theirs && !self.cgroups.has_id(theirs));
            differ && self.membership.is_some() && self.membership == membership()
        };
        has_session_uid() && !is_in_foreign_cgroup() && !self.is_held_outside(socket.inode)
    }

    fn is_held_outside(&self, inode: u32) -> bool {
        let Ok(own_namespace) = fs::read_link("/proc/self/ns/pid") else { return false };
        let socket = PathBuf::from(format!("socket:[{inode}]"));
        let holds = |pid: &u32| {
            let mut fds = std::iter::once_with(|| fs::read_dir(format!("/proc/{pid}/fd")))
                .flatten()
                .flatten()
                .flatten();
            fs::read_link(format!("/proc/{pid}/ns/pid")).is_ok_and(|namespace| namespace == own_namespace)
                && fds.any(|fd| fs::read_link(fd.path()).is_ok_and(|target| target == socket))
        };
        let newest_first = || {
            let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
            let mut pids: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
            // The daemon has the most fds, so it comes last.
            let own_pid = std::process::id();
            pids.sort_by_key(|pid| (*pid == own_pid, u32::MAX - pid));
            pids.into_iter().find(holds)
        };
        let holder = Some(self.last_client.load(Ordering::Relaxed)).filter(holds).or_else(newest_first);
        holder.inspect(|pid| self.last_client.store(*pid, Ordering::Relaxed)).is_some()
    }
}

/// Whether a process of a container can have this uid on the host. A daemon without root cannot inspect
/// other users' processes, so only their uid can clear them.
fn container_may_take(uid: u32) -> bool {
    let is_subordinate = |ids: &SubordinateIds| ids.in_container(uid, 0).0.is_some();
    may_mount() || uid == own_ids().0 || SubordinateIds::get().is_some_and(is_subordinate)
}

/// Connecting a UDP socket sends nothing. It only picks a source, which for a local address is itself.
fn is_local(address: IpAddr) -> bool {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { std::net::Ipv6Addr::UNSPECIFIED.into() };
    let source = UdpSocket::bind((any, 0))
        .and_then(|socket| socket.connect((address, 9)).and_then(|()| socket.local_addr()));
    address.is_loopback() || source.map_or(true, |source| source.ip() == address)
}

fn probe() -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    look_up(client.local_addr()?, listener.local_addr()?)?
        .map(drop)
        .ok_or_else(|| io::Error::other("the kernel has no TCP diagnostics"))
}

struct Socket {
    uid: u32,
    inode: u32,
    /// Its id in the unified hierarchy.
    cgroup: Option<u64>,
}

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_CGROUP_ID: u16 = 21;
const TCP_LISTEN: u8 = 10;

/// The socket in this network namespace that is connected from `source` to `destination`, if some
/// process still has it open.
fn look_up(source: SocketAddr, destination: SocketAddr) -> io::Result<Option<Socket>> {
    let padded = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(v4) => [&v4.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(v6) => v6.octets().into(),
    };
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    const IPPROTO_TCP: u8 = 6;
    let family = if source.ip().to_canonical().is_ipv4() { AF_INET } else { AF_INET6 };
    // An `inet_diag_req_v2` for any state, interface and cookie.
    let request: [&[u8]; 8] = [
        &[family, IPPROTO_TCP, 0, 0],
        &[0xff; 4],
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &padded(source),
        &padded(destination),
        &[0; 4],
        &[0xff; 8],
    ];
    match netlink::request(Some(SOCK_DIAG), SOCK_DIAG_BY_FAMILY, 0, &request.concat()) {
        Ok(reply) => Ok(parse(&reply)),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Reads an `inet_diag_msg` and the attributes after it.
fn parse(message: &[u8]) -> Option<Socket> {
    let state = *message.get(1)?;
    let uid = u32::from_ne_bytes(field(message, 64)?);
    let inode = u32::from_ne_bytes(field(message, 68)?);
    let mut offset = 72;
    let mut cgroup = None;
    while let Some(length @ 4..) = field(message, offset).map(u16::from_ne_bytes) {
        if field(message, offset + 2).map(u16::from_ne_bytes) == Some(INET_DIAG_CGROUP_ID) {
            cgroup = field(message, offset + 4).map(u64::from_ne_bytes);
        }
        offset += usize::from(length).next_multiple_of(4);
    }
    // With no connection to match, the kernel offers a listener on the port instead.
    (inode != 0 && state != TCP_LISTEN).then_some(Socket { uid, inode, cgroup })
}
