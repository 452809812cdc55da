//! Finds sessions, commands, shell sessions, terminals and contexts by id.

use std::hash::Hash;
use std::str::FromStr;

use dashmap::DashMap;
use execd_budget::Reservation;
use uuid::Uuid;

/// Its methods return clones, so no caller holds one of its locks.
pub struct Registry<T, Id = Uuid>(DashMap<Id, Entry<T>>);

pub struct Entry<T> {
    pub value: T,
    /// Released when the entry is dropped.
    _reservation: Option<Reservation>,
}

impl<T, Id: Eq + Hash> Default for Registry<T, Id> {
    fn default() -> Self {
        Self(DashMap::new())
    }
}

impl<T: Clone, Id: Eq + Hash + FromStr> Registry<T, Id> {
    /// `reservation` is for a value that counts against a budget for as long as it is registered.
    /// A value that stays after its work has ended leaves the reservation with that work.
    pub fn insert(&self, id: Id, value: T, reservation: Option<Reservation>) {
        self.0.insert(id, Entry { value, _reservation: reservation });
    }

    /// A caller that has yet to clean up keeps the entry, and so its reservation, until it is done.
    pub fn remove(&self, id: &Id) -> Option<Entry<T>> {
        self.0.remove(id).map(|(_, entry)| entry)
    }

    pub fn contains(&self, id: &Id) -> bool {
        self.0.contains_key(id)
    }

    pub fn get(&self, id: &Id) -> Option<T> {
        self.0.get(id).map(|entry| entry.value.clone())
    }

    /// Looks up an id as a client wrote it. A malformed one finds nothing.
    pub fn find(&self, id: &str) -> Option<T> {
        self.get(&id.parse().ok()?)
    }

    /// In no particular order.
    pub fn list(&self) -> Vec<T> {
        self.0.iter().map(|entry| entry.value.clone()).collect()
    }
}
