//! Counts the space that removals free after their delete was answered, so that it cannot hide a
//! live session's growth on the same disk.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);

/// Runs `remove`, which frees at most `bytes`.
pub fn count<T>(bytes: u64, remove: impl FnOnce() -> T) -> T {
    BEGUN.fetch_add(bytes, SeqCst);
    let removed = remove();
    ENDED.fetch_add(bytes, SeqCst);
    removed
}

pub fn ended_bytes() -> u64 {
    ENDED.load(SeqCst)
}

/// Less an earlier `ended_bytes`, this is at least what they have freed since then.
pub fn begun_bytes() -> u64 {
    BEGUN.load(SeqCst)
}
