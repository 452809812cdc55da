//! One request to the kernel, and its one reply. See netlink(7).

use std::io;

use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

/// `NLM_F_ACK`. A request that returns no data needs this flag to get a reply.
pub const ACKNOWLEDGE: u16 = 4;
const NLM_F_REQUEST: u16 = 1;
const NLMSG_ERROR: u16 = 2;
/// The size of a `nlmsghdr`: length, type, flags, sequence number and port.
const HEADER_BYTES: usize = 16;
const MAX_REPLY_BYTES: usize = 1024;

/// Returns the reply's payload, which is empty for an acknowledgement. `None` is the routing protocol.
pub fn request(protocol: Option<Protocol>, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
    let length = u32::try_from(HEADER_BYTES + payload.len()).map_err(io::Error::other)?;
    let flags = NLM_F_REQUEST | flags;
    let message: [&[u8]; 5] =
        [&length.to_ne_bytes(), &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], payload];
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    send(&socket, &message.concat(), SendFlags::empty())?;

    // The kernel queues its reply before `send` returns.
    let mut buffer = [0; MAX_REPLY_BYTES];
    let (length, _) = recv(&socket, &mut buffer, RecvFlags::DONTWAIT)?;
    let truncated = || io::Error::other("the netlink reply is too short");
    let (header, payload) = buffer[..length].split_first_chunk::<HEADER_BYTES>().ok_or_else(truncated)?;
    if u16::from_ne_bytes([header[4], header[5]]) != NLMSG_ERROR {
        return Ok(payload.into());
    }
    match i32::from_ne_bytes(*payload.first_chunk().ok_or_else(truncated)?) {
        0 => Ok(Vec::new()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
