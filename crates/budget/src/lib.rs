//! Totals on what clients and workloads can make the daemon hold. Each has a setting and metrics.
//!
//! A reload may change a limit. Lowering one ends nothing: new work is refused until enough is released.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use execd_conf::Settings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Notify;
use tokio::time::timeout;

/// How long `Budget::reserve` waits for room before it refuses.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(1);

/// Each row gives a budget, its setting, the limit that the settings give it, and what a refused client can do.
macro_rules! budgets {
    ($($(#[$doc:meta])* $name:ident: $setting:ident, $limit:expr, $advice:literal;)*) => {
        $($(#[$doc])* pub static $name: Budget = Budget {
            setting: stringify!($setting),
            advice: $advice,
            limit_of: |settings| $limit(&settings.$setting),
            limit: AtomicU64::new(u64::MAX),
            refusals: AtomicU64::new(0),
            counter: LazyLock::new(Counter::default),
        };)*

        pub static ALL: &[&Budget] = &[$(&$name),*];
    };
}

budgets! {
    /// Bytes of request bodies, from their first byte until the request has no more use for them.
    BODIES: bodies_total_max_bytes, bytes, "try again later";
    /// Bytes of replies that wait for their clients to read them.
    STREAMS: streams_total_max_bytes, bytes, "read or close the streams that are open";
    /// Bytes of output kept for commands, background runs and terminals.
    LOGS: logs_total_max_bytes, bytes, "try again later";
    /// Bytes of saved shell state, in sessions and their checkpoints.
    SHELL_STATE: shell_state_total_max_bytes, bytes, "delete a checkpoint or a session first";
    /// Sessions that have ended and can still be looked up.
    RETAINED_SESSIONS: max_retained_sessions, count, "purge an ended session first";
    SESSIONS: max_sessions, count, "delete a session first";
    /// Runs in isolated sessions and in shell sessions.
    RUNS: max_runs, count, "wait for a run or stop one";
    COMMANDS: max_commands, count, "wait for one to end, or stop one";
    SHELL_SESSIONS: max_shell_sessions, count, "wait for one to end, or stop one";
    TERMINALS: max_terminals, count, "delete a terminal first";
    CONTEXTS: max_contexts, count, "delete a context first";
    /// SQL calls in progress, each of which has a connection to the database.
    SQL_CALLS: max_sql_calls, count, "wait for one to end, or interrupt one";
    /// File requests in progress, each of which has a thread.
    FILE_REQUESTS: max_file_requests, count, "try again later";
    CONNECTIONS: max_connections, count, "close a connection or delete a session";
    /// Nothing reserves from it: it is the daemon's soft `RLIMIT_NOFILE`, which the kernel enforces.
    DESCRIPTORS: max_descriptors, descriptors,
        "close a connection, delete a session, or raise the limit on open files (RLIMIT_NOFILE)";
}

fn bytes(size: &execd_conf::Size) -> u64 {
    size.ceiling()
}

fn count(count: &usize) -> u64 {
    *count as u64
}

fn descriptors(count: &Option<usize>) -> u64 {
    let hard_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    count.map_or(hard_limit, |count| hard_limit.min(count as u64))
}

/// Puts the limits of `settings` in force.
pub fn configure(settings: &Settings) {
    for budget in ALL {
        budget.limit.store((budget.limit_of)(settings), SeqCst);
        budget.counter.0.released.notify_waiters();
    }
    let limit = Rlimit { current: Some(DESCRIPTORS.limit()), ..getrlimit(Resource::Nofile) };
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!(%error, "cannot apply max_descriptors");
    }
}

/// A limit is reached. The message names its setting.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Exceeded(String);

/// One total for the whole daemon.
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
    pub fn limit(&self) -> u64 {
        self.limit.load(SeqCst)
    }

    pub fn used(&self) -> u64 {
        self.counter.0.used.load(SeqCst)
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.load(SeqCst)
    }

    /// Whether a quarter is in use. Buffers that only add speed should then be small.
    pub fn is_busy(&self) -> bool {
        self.used() > self.limit() / 4
    }

    /// Whether three quarters are in use. Those who hold a share and do nothing with it should then lose it.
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
            let released = self.counter.0.released.notified();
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

/// The amount in use of a budget, or of something whose limit holds for one session.
#[derive(Default)]
pub struct Counter(Arc<Usage>);

#[derive(Default)]
struct Usage {
    used: AtomicU64,
    released: Notify,
}

impl Counter {
    pub fn reserve(&self, amount: u64, limit: u64) -> Option<Reservation> {
        let add = |used: u64| used.checked_add(amount).filter(|sum| *sum <= limit);
        self.0.used.fetch_update(SeqCst, SeqCst, add).ok()?;
        Some(Reservation { usage: self.0.clone(), amount })
    }

    /// Reserves one of `limit` places.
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

tokio::task_local! {
    static BODY_CHARGE: RefCell<BodyCharge>;
}

/// A request's share of `BODIES`. It lasts until the route returns and every clone is dropped, so a
/// task that keeps part of the body for longer than the route should keep a clone with it.
#[derive(Clone, Default)]
pub struct BodyCharge {
    _reservation: Option<Arc<Reservation>>,
}

impl BodyCharge {
    /// Runs a route, inside which `set` and `current` refer to its request.
    pub fn scope<F: Future>(route: F) -> impl Future<Output = F::Output> {
        BODY_CHARGE.scope(RefCell::default(), route)
    }

    pub fn set(reservation: Reservation) {
        let charge = Self { _reservation: Some(Arc::new(reservation)) };
        let _ = BODY_CHARGE.try_with(|current| current.replace(charge));
    }

    /// Call this before spawning a task: in any other task than the route's, it is empty.
    pub fn current() -> Self {
        BODY_CHARGE.try_with(|current| current.borrow().clone()).unwrap_or_default()
    }
}

/// Refuses a request that would wait behind too many others. Every request is first in line for a moment.
pub fn check_queue(waiting: usize, settings: &Settings) -> Result<(), Exceeded> {
    let limit = settings.max_queued_per_session;
    if waiting >= limit.max(1) {
        return Err(Exceeded(format!("max_queued_per_session ({limit}) is reached; try again later")));
    }
    Ok(())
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
