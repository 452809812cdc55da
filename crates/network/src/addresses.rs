//! What no policy can allow: special addresses, the host's own, and the daemon's port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

use execd_sys::netlink;

use crate::namespace::{RTM_GETROUTE, RTN_UNICAST, family_and_octets};

static DAEMON_PORT: OnceLock<u16> = OnceLock::new();

/// Keeps `port`, on which the daemon listens, out of every policy's `host_ports`.
pub fn protect_port(port: u16) {
    let _ = DAEMON_PORT.set(port);
}

pub fn is_daemon_port(port: u16) -> bool {
    DAEMON_PORT.get() == Some(&port)
}

/// Whether `address` is loopback, link-local, multicast, reserved, or a cloud's metadata service.
pub fn is_special(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_special_v4(address),
        IpAddr::V6(address) => is_special_v6(address),
    }
}

fn is_special_v4(address: Ipv4Addr) -> bool {
    matches!(
        address.octets(),
        [0 | 127 | 224..=255, ..]
            | [169, 254, ..]
            // Protocol assignments, with the sessions' own address and Oracle's metadata service.
            | [192, 0, 0, _]
            // Alibaba's metadata service, and Azure's.
            | [100, 100, 100, 200]
            | [168, 63, 129, 16]
    )
}

fn is_special_v6(address: Ipv6Addr) -> bool {
    let embedded = |high: u16, low: u16| Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low));
    match address.segments() {
        // NAT64 and 6to4 lead to an IPv4 address.
        [0x64, 0xff9b, .., high, low] | [0x2002, high, low, ..] => is_special_v4(embedded(high, low)),
        // Unspecified, loopback and IPv4-compatible; link-local, site-local and multicast.
        [0, 0, 0, 0, ..] | [0xfe80..=0xffff, ..] => true,
        // The metadata services of AWS, Google and Oracle.
        [0xfd00, 0xec2, ..] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254] | [0xfd00, 0xc1, ..] => true,
        _ => false,
    }
}

/// Whether the host's routes lead from `address` to another machine, and not to the host itself. An
/// error means that they lead nowhere. This only asks the kernel, so it sends nothing.
pub fn is_remote(address: IpAddr) -> io::Result<bool> {
    const RTA_DST: u16 = 1;
    const RTCF_LOCAL: u32 = 1 << 31;
    let (family, octets) = family_and_octets(address.to_canonical());
    let prefix_bits = if octets.len() == 4 { 32 } else { 128 };
    // An `rtmsg`, whose last two fields are the route's type and its flags.
    let request = [&[family, prefix_bits][..], &[0; 10], &netlink::attribute(RTA_DST, &octets)].concat();
    let route = netlink::request(None, RTM_GETROUTE, 0, &request)?;
    let Some(&[.., kind, a, b, c, d]) = route.first_chunk::<12>() else {
        return Err(io::Error::other("the kernel's route is too short"));
    };
    Ok(kind == RTN_UNICAST && u32::from_ne_bytes([a, b, c, d]) & RTCF_LOCAL == 0)
}
