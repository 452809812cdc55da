//! An amount in use, and the reservations that make it up.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

/// The amount in use of a budget, or of something whose limit holds for one session.
#[derive(Default)]
pub struct Counter(Arc<Usage>);

#[derive(Default)]
struct Usage {
    used: AtomicU64,
    released: Notify,
}

impl Counter {
    pub(crate) fn used(&self) -> u64 {
        self.0.used.load(SeqCst)
    }

    /// Notified whenever a reservation shrinks.
    pub(crate) fn released(&self) -> &Notify {
        &self.0.released
    }

    pub fn reserve(&self, amount: u64, limit: u64) -> Option<Reservation> {
        let add = |used: u64| used.checked_add(amount).filter(|sum| *sum <= limit);
        self.0.used.fetch_update(SeqCst, SeqCst, add).ok()?;
        Some(Reservation { usage: self.0.clone(), amount })
    }

    /// Reserves 1, if the total then stays within `limit`.
    pub fn take(&self, limit: usize) -> Option<Reservation> {
        self.reserve(1, limit as u64)
    }
}

/// A share of a budget. Dropping it releases the share.
pub struct Reservation {
    usage: Arc<Usage>,
    amount: u64,
}

impl Reservation {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Takes over `other`, which is of the same budget.
    pub fn merge(&mut self, mut other: Self) {
        debug_assert!(Arc::ptr_eq(&self.usage, &other.usage));
        self.amount += std::mem::take(&mut other.amount);
    }

    /// Makes it `amount`, even past the limit.
    pub fn resize(&mut self, amount: u64) {
        if amount > self.amount {
            self.usage.used.fetch_add(amount - self.amount, SeqCst);
            self.amount = amount;
        }
        self.shrink_to(amount);
    }

    /// Releases what it holds beyond `amount`.
    pub fn shrink_to(&mut self, amount: u64) {
        let surplus = self.amount.saturating_sub(amount);
        if surplus > 0 {
            self.amount = amount;
            self.usage.used.fetch_sub(surplus, SeqCst);
            self.usage.released.notify_waiters();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_releases_what_it_holds_once() {
        let counter = Counter::default();
        let mut first = counter.reserve(6, 10).unwrap();
        assert!(counter.reserve(5, 10).is_none());
        first.merge(counter.reserve(4, 10).unwrap());
        first.shrink_to(3);
        assert!(counter.reserve(8, 10).is_none());
        assert!(counter.reserve(7, 10).is_some());
        drop(first);
        assert!(counter.reserve(10, 10).is_some());
    }
}
