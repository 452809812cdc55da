//! The record of a session's recent refusals.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::SystemTime;

use execd_api::Time;
use execd_api::network::{Denial, DenialReason};

/// A repeated refusal counts once.
const MAX_DENIALS: usize = 256;

/// Oldest first.
#[derive(Default)]
pub struct Denials(VecDeque<Denial>);

impl Denials {
    pub fn add(&mut self, name: Option<String>, destination: Option<SocketAddr>, reason: DenialReason) {
        let (address, port) = destination.map(|destination| (destination.ip(), destination.port())).unzip();
        let is_same =
            |old: &Denial| (old.address, old.port, old.reason) == (address, port, reason) && old.name == name;
        let earlier = self.0.iter().rposition(is_same).and_then(|index| self.0.remove(index));
        if self.0.len() == MAX_DENIALS {
            self.0.pop_front();
        }
        let count = earlier.map_or(1, |earlier| earlier.count + 1);
        self.0.push_back(Denial { name, address, port, reason, count, last_at: Time(SystemTime::now()) });
    }

    pub fn list(&self) -> Vec<Denial> {
        self.0.iter().cloned().collect()
    }
}
