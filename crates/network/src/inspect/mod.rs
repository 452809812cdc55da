//! Finds the hosts that a client names: TLS's server name, and the `Host` of each HTTP/1 request.
//!
//! Nothing is held back to be inspected, so a protocol that is neither, or in which the server speaks
//! first, is never delayed. A host is found no later than in the chunk that completes its message. So if
//! that chunk is refused, the server has nothing to act on.

mod http;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use rustls::server::Acceptor;

use self::http::Requests;
use crate::name::HostName;

/// A handshake record, and the first byte of its version.
const TLS_START: [u8; 2] = [0x16, 3];

#[derive(Clone, Debug, PartialEq)]
pub enum Host {
    Name(HostName),
    Address(IpAddr),
}

impl Host {
    /// Reads a host that may have a port.
    fn parse(authority: &str) -> Option<Self> {
        let is_port = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let host =
            authority.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(authority, |(host, _)| host);
        let address = match host.strip_prefix('[') {
            Some(rest) => Some(rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_canonical()),
            None => host.parse().ok().map(IpAddr::V4),
        };
        address.map(Self::Address).or_else(|| HostName::parse(host).map(Self::Name))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    Host(Host),
    /// It is TLS or HTTP, but so malformed that a server might find a host in it where we do not.
    Unreadable,
}

pub enum Inspector {
    /// Also the state in which it is not yet clear what the client speaks.
    Http(Requests),
    Tls(Box<Acceptor>),
    Done,
}

impl Default for Inspector {
    fn default() -> Self {
        Self::Http(Requests::default())
    }
}

impl Inspector {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Done)
    }

    /// Consumes `bytes` up to the next finding. `None` means that they hold no more.
    pub fn next_finding(&mut self, bytes: &mut &[u8]) -> Option<Finding> {
        while !bytes.is_empty() {
            let step = match self {
                Self::Done => return None,
                Self::Http(requests) => requests.step(bytes),
                Self::Tls(acceptor) => read_hello(acceptor, bytes),
            };
            match step {
                Step::Continue => {}
                Step::Host(host) => return Some(Finding::Host(host)),
                Step::Tls => {
                    let mut acceptor = Box::<Acceptor>::default();
                    read_hello(&mut acceptor, &mut &TLS_START[..]);
                    *self = Self::Tls(acceptor);
                }
                Step::End(finding) => {
                    *self = Self::Done;
                    return finding;
                }
            }
        }
        None
    }
}

/// What one step over the client's bytes has shown.
enum Step {
    Continue,
    Host(Host),
    /// `TLS_START` has just been read.
    Tls,
    /// The rest is opaque.
    End(Option<Finding>),
}

const UNREADABLE: Step = Step::End(Some(Finding::Unreadable));

fn read_hello(acceptor: &mut Acceptor, bytes: &mut &[u8]) -> Step {
    if acceptor.read_tls(bytes).is_err() {
        return UNREADABLE;
    }
    match acceptor.accept() {
        Ok(None) => Step::Continue,
        Ok(Some(accepted)) => Step::End(
            accepted
                .client_hello()
                .server_name()
                .map(|name| Host::parse(name).map_or(Finding::Unreadable, Finding::Host)),
        ),
        Err(_) => UNREADABLE,
    }
}
