//! The addresses that a session has been given for its names.

use std::collections::VecDeque;
use std::net::IpAddr;

use crate::name::HostName;

/// Programs keep an address long past its time to live, so only this count makes one expire.
const MAX_ENTRIES: usize = 4096;

/// Oldest first.
#[derive(Default)]
pub struct Resolved(VecDeque<(IpAddr, HostName)>);

impl Resolved {
    pub fn add(&mut self, name: &HostName, addresses: &[IpAddr]) {
        self.0.retain(|(address, known)| !(known == name && addresses.contains(address)));
        self.0.drain(..(self.0.len() + addresses.len()).saturating_sub(MAX_ENTRIES));
        self.0.extend(addresses.iter().map(|address| (*address, name.clone())));
    }

    /// Newest first.
    pub fn names_of(&self, address: IpAddr) -> Vec<HostName> {
        self.0.iter().rev().filter(|(known, _)| *known == address).map(|(_, name)| name.clone()).collect()
    }

    /// Newest first.
    pub fn addresses_of(&self, name: &HostName) -> Vec<IpAddr> {
        self.0.iter().rev().filter(|(_, known)| known == name).map(|(address, _)| *address).collect()
    }
}
