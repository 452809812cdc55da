//! Requests to the kernel, and their replies. See netlink(7).

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, sendto, socket_with,
};

/// `NLM_F_ACK`. A request that returns no data needs this flag to get a reply.
pub const ACKNOWLEDGE: u16 = 4;
/// `NLM_F_DUMP`.
pub const DUMP: u16 = 0x300;
/// `NLM_F_CREATE`.
pub const CREATE: u16 = 0x400;
/// `NLM_F_APPEND`.
pub const APPEND: u16 = 0x800;
const NLM_F_REQUEST: u16 = 1;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
/// The size of a `nlmsghdr`: length, type, flags, sequence number and port.
const HEADER_BYTES: usize = 16;
/// The kernel makes no datagram larger, unless the reader offers more.
const MAX_REPLY_BYTES: usize = 8192;

/// One message, with its header. The length of `payload` must be a multiple of four.
pub fn message(kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(HEADER_BYTES + payload.len()).expect("our messages are short");
    let flags = NLM_F_REQUEST | flags;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], payload].concat()
}

/// One attribute, with its header and padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("our attributes are short");
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Returns the reply's payload, which is empty for an acknowledgement. `None` is the routing protocol.
pub fn request(protocol: Option<Protocol>, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    Ok(exchange(socket, &message(kind, flags, payload))?.pop().unwrap_or_default())
}

/// Sends `messages` together. Returns the payloads of the replies that hold data, or the first error.
pub fn exchange(socket: impl AsFd, messages: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    // When the destination is named, the kernel checks only the sender's capabilities, and not those of
    // the process that made the socket.
    sendto(&socket, messages, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
    let truncated = || io::Error::other("the netlink reply is too short");
    let mut payloads = Vec::new();
    let mut failure = None;
    let mut buffer = [0; MAX_REPLY_BYTES];
    loop {
        // The kernel queues its replies before `sendto` returns, and each further part of a dump
        // before the last `recv` does.
        let mut rest = match recv(&socket, &mut buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return failure.map_or(Ok(payloads), Err),
            received => &buffer[..received?.0],
        };
        while let Some(&[a, b, c, d, low, high]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let payload = rest.get(HEADER_BYTES..length).ok_or_else(truncated)?;
            if matches!(u16::from_ne_bytes([low, high]), NLMSG_ERROR | NLMSG_DONE) {
                let code = i32::from_ne_bytes(*payload.first_chunk().ok_or_else(truncated)?);
                failure = failure.or((code != 0).then(|| io::Error::from_raw_os_error(-code)));
            } else {
                payloads.push(payload.into());
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
