//! The redirect rules of a session's namespace, as one netlink batch. In the syntax of nft(8):
//!
//! ```text
//! table ip execd { chain output { type nat hook output priority -100
//!     ip daddr 127.0.0.0/8 accept
//!     ip daddr <the session's address> accept
//!     meta l4proto tcp redirect to :<port>
//!     udp dport 53 redirect to :<port>
//!     drop
//! } }
//! ```
//!
//! IPv6 has a table of its own, without the rule for UDP. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::{IpAddr, Ipv6Addr};

use execd_sys::netlink::{APPEND, CREATE, attribute, message};

use crate::dns::DNS_PORT;
use crate::namespace::family_and_octets;

const BATCH_BEGIN: u16 = 0x10;
const BATCH_END: u16 = 0x11;
const SUBSYSTEM: u8 = 10;
const NEW_TABLE: u8 = 0;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;
const NESTED: u16 = 0x8000;

const OUTPUT_HOOK: u32 = 3;
const DESTINATION_NAT_PRIORITY: i32 = -100;
const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const DROP: u32 = 0;
const ACCEPT: u32 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// `own_addresses` has the session's address in each family.
pub fn batch(own_addresses: &[IpAddr], port: u16) -> Vec<u8> {
    let mark = |kind| message(kind, 0, &[0, 0, 0, SUBSYSTEM]);
    let tables = own_addresses.iter().flat_map(|address| table(*address, port));
    [mark(BATCH_BEGIN), tables.collect(), mark(BATCH_END)].concat()
}

fn table(own_address: IpAddr, port: u16) -> Vec<u8> {
    let (family, own) = family_and_octets(own_address);
    let (destination_offset, loopback) = match own_address {
        IpAddr::V4(_) => (16, vec![127]),
        IpAddr::V6(_) => (24, Ipv6Addr::LOCALHOST.octets().into()),
    };
    let accept =
        |prefix: &[u8]| [header_is(NETWORK_HEADER, destination_offset, prefix), verdict(ACCEPT)].concat();
    let mut rules = vec![accept(&loopback), accept(&own), [protocol_is(TCP), redirect(port)].concat()];
    if own_address.is_ipv4() {
        let is_dns = header_is(TRANSPORT_HEADER, 2, &DNS_PORT.to_be_bytes());
        rules.push([protocol_is(UDP), is_dns, redirect(port)].concat());
    }
    // The default route would deliver the rest to the session itself, so that any address answered a ping.
    rules.push(verdict(DROP));

    // Each message begins with the table's name.
    let create = |kind: u8, attributes: &[Vec<u8>]| {
        let payload = [vec![family, 0, 0, 0], text(1, "execd"), attributes.concat()].concat();
        let flags = if kind == NEW_RULE { CREATE | APPEND } else { CREATE };
        message(u16::from_be_bytes([SUBSYSTEM, kind]), flags, &payload)
    };
    let hook = nested(4, &[number(1, OUTPUT_HOOK), number(2, DESTINATION_NAT_PRIORITY.cast_unsigned())]);
    let mut messages =
        vec![create(NEW_TABLE, &[]), create(NEW_CHAIN, &[text(3, "output"), hook, text(7, "nat")])];
    messages.extend(rules.into_iter().map(|rule| create(NEW_RULE, &[text(2, "output"), nested(4, &[rule])])));
    messages.concat()
}

fn header_is(header: u32, offset: u32, value: &[u8]) -> Vec<u8> {
    let length = u32::try_from(value.len()).expect("it is at most an address");
    let load = [number(1, REGISTER), number(2, header), number(3, offset), number(4, length)];
    [expression("payload", &load), register_is(value)].concat()
}

fn protocol_is(protocol: u8) -> Vec<u8> {
    const TRANSPORT_PROTOCOL: u32 = 16;
    [expression("meta", &[number(1, REGISTER), number(2, TRANSPORT_PROTOCOL)]), register_is(&[protocol])]
        .concat()
}

fn register_is(value: &[u8]) -> Vec<u8> {
    const EQUAL: u32 = 0;
    expression("cmp", &[number(1, REGISTER), number(2, EQUAL), nested(3, &[attribute(1, value)])])
}

fn verdict(code: u32) -> Vec<u8> {
    expression("immediate", &[number(1, VERDICT_REGISTER), nested(2, &[nested(2, &[number(1, code)])])])
}

fn redirect(port: u16) -> Vec<u8> {
    let load =
        expression("immediate", &[number(1, REGISTER), nested(2, &[attribute(1, &port.to_be_bytes())])]);
    [load, expression("redir", &[number(1, REGISTER)])].concat()
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(NESTED | kind, &attributes.concat())
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}
