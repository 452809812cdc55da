//! Private networks: the egress policy, DNS and the relay.
//!
//! A session's network namespace has only a loopback, so no packet can leave it. Rules inside it redirect
//! outgoing connections and DNS queries to sockets that the daemon holds. The daemon judges each, and
//! connects or resolves from its own namespace. The rules only make that transparent: without them a
//! session would reach nothing.

mod addresses;
mod denials;
mod dns;
mod inspect;
mod name;
mod namespace;
mod network;
mod nftables;
mod policy;
mod pump;
mod relay;
mod resolved;

pub use self::addresses::protect_port;
pub use self::namespace::{NAME_SERVER, RelaySockets};
pub use self::network::{Change, Network, UpdateError};
pub use self::policy::{InvalidPolicy, Policy};
