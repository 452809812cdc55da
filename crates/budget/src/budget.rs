//! One total for the whole daemon: its limit, and how work past it waits or is refused.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use execd_conf::Settings;
use tokio::time::timeout;

use crate::counter::{Counter, Reservation};

/// How long `Budget::reserve` waits for room before it refuses.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(1);

/// A limit is reached. The message names its setting.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Exceeded(String);

pub struct Budget {
    /// The name of the setting, which is also the label of its metrics.
    pub setting: &'static str,
    advice: &'static str,
    limit_of: fn(&Settings) -> u64,
    limit: AtomicU64,
    refusals: AtomicU64,
    counter: LazyLock<Counter>,
}

impl Budget {
    pub(crate) const fn new(
        setting: &'static str,
        advice: &'static str,
        limit_of: fn(&Settings) -> u64,
    ) -> Self {
        Self {
            setting,
            advice,
            limit_of,
            limit: AtomicU64::new(u64::MAX),
            refusals: AtomicU64::new(0),
            counter: LazyLock::new(Counter::default),
        }
    }

    /// Takes its limit from `settings`, and lets waiting reservations try again.
    pub(crate) fn configure(&self, settings: &Settings) {
        self.limit.store((self.limit_of)(settings), SeqCst);
        self.counter.released().notify_waiters();
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(SeqCst)
    }

    pub fn used(&self) -> u64 {
        self.counter.used()
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.load(SeqCst)
    }

    /// Whether a quarter is in use. Buffers that only add speed should then be small.
    pub fn is_busy(&self) -> bool {
        self.used() > self.limit() / 4
    }

    /// Whether three quarters are in use. Idle reservations should then be given up.
    pub fn is_under_pressure(&self) -> bool {
        self.used() > self.limit() / 4 * 3
    }

    pub fn is_full(&self) -> bool {
        self.used() >= self.limit()
    }

    /// Reserves `amount` if the total then stays within `ceiling`.
    pub fn reserve_if_below(&self, amount: u64, ceiling: u64) -> Option<Reservation> {
        self.counter.reserve(amount, ceiling)
    }

    /// Reserves `amount` if it fits. For a caller that has another way to go on if it does not.
    pub fn reserve_if_room(&self, amount: u64) -> Option<Reservation> {
        self.counter.reserve(amount, self.limit())
    }

    /// Reserves `amount`, or refuses at once.
    pub fn try_reserve(&self, amount: u64) -> Result<Reservation, Exceeded> {
        self.reserve_if_room(amount).ok_or_else(|| self.refuse())
    }

    /// Reserves `amount`, or refuses if no room comes within a moment.
    pub async fn reserve(&self, amount: u64) -> Result<Reservation, Exceeded> {
        self.reserve_below(amount, self.limit()).await
    }

    /// As `reserve`, with `ceiling` in place of the limit.
    pub async fn reserve_below(&self, amount: u64, ceiling: u64) -> Result<Reservation, Exceeded> {
        let wait = self.wait_for(|| self.reserve_if_below(amount, ceiling));
        timeout(RESERVE_TIMEOUT, wait).await.map_err(|_| self.refuse())
    }

    /// Waits for as long as the budget is used up.
    pub async fn wait_for_room(&self) {
        self.wait_for(|| (!self.is_full()).then_some(())).await;
    }

    /// Tries `attempt` now, and again after each release.
    async fn wait_for<T>(&self, attempt: impl Fn() -> Option<T>) -> T {
        loop {
            let released = self.counter.released().notified();
            match attempt() {
                Some(value) => return value,
                None => released.await,
            }
        }
    }

    /// Counts `amount` even past the limit. For what exists already and must not be lost.
    pub fn charge(&self, amount: u64) -> Reservation {
        self.counter.reserve(amount, u64::MAX).expect("no total comes near 2^64")
    }

    /// Refuses new work while the budget is used up.
    pub fn check(&self) -> Result<(), Exceeded> {
        if self.is_full() { Err(self.refuse()) } else { Ok(()) }
    }

    /// Counts a refusal, and gives the error that names the setting.
    pub fn refuse(&self) -> Exceeded {
        self.refusals.fetch_add(1, SeqCst);
        Exceeded(format!("{} ({}) is reached; {}", self.setting, self.limit(), self.advice))
    }
}

/// Refuses a request that would wait behind too many others.
/// A limit of 0 acts as 1, since every request is queued briefly.
pub fn check_queue(waiting: usize, settings: &Settings) -> Result<(), Exceeded> {
    let limit = settings.max_queued_per_session;
    if waiting >= limit.max(1) {
        return Err(Exceeded(format!("max_queued_per_session ({limit}) is reached; try again later")));
    }
    Ok(())
}
