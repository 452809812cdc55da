//! Counts the bytes that background deletes free. The quota reads a disk's free space, in which such a
//! delete would otherwise hide a live session's growth.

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

/// The total size of the background deletes that have finished.
pub fn ended_bytes() -> u64 {
    ENDED.load(SeqCst)
}

/// The total size of the background deletes that have started. Subtract an earlier `ended_bytes()` to
/// get an upper bound on the bytes freed since that was read.
pub fn begun_bytes() -> u64 {
    BEGUN.load(SeqCst)
}
