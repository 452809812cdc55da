//! Work on files that live in memory.

use std::io;

/// Copying this much takes about as long as handing it to another thread.
const INLINE_BYTES: u64 = 64 << 10;

/// Does `work` on a tmpfs, which never waits for a device: in place if it moves few bytes, and
/// otherwise on a blocking thread.
pub async fn in_memory<T: Send + 'static>(
    bytes: u64,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if bytes <= INLINE_BYTES { work() } else { tokio::task::spawn_blocking(work).await? }
}
