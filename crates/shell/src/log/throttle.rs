//! Slows a flood of output that no client is reading.
//!
//! The daemon records it on CPU time that no session's limit covers. While the recorder pauses, the
//! pipe fills and the writer waits.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

/// A read takes at most 64 KiB, so these are up to 16 MiB that are never slowed.
const FREE_READS: u64 = 256;
/// With the pause, this allows a flood up to 128 MiB a second.
const READS_PER_PAUSE: u64 = 16;
const PAUSE: Duration = Duration::from_millis(8);
/// Output that takes longer than this over `READS_PER_PAUSE` reads is no flood.
const SLOW_BATCH: Duration = Duration::from_millis(250);

/// Held during a pause. The runs of a session share one, so many floods cost the daemon as much as one.
pub type ThrottleLock = Arc<Mutex<()>>;

pub struct Throttle {
    lock: ThrottleLock,
    reads: u64,
    batch_began: Instant,
}

impl Throttle {
    pub(super) fn new(lock: ThrottleLock) -> Self {
        Self { lock, reads: 0, batch_began: Instant::now() }
    }

    /// Counts one read from the pipe, and pauses if a pause is due.
    pub async fn count_read(&mut self) {
        self.reads += 1;
        if !self.reads.is_multiple_of(READS_PER_PAUSE) {
            return;
        }
        if self.reads > FREE_READS && self.batch_began.elapsed() < SLOW_BATCH {
            let _turn = self.lock.lock().await;
            sleep(PAUSE).await;
        }
        self.batch_began = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_a_long_and_fast_log_waits_for_its_turn() {
        let lock = ThrottleLock::default();
        let _other_flood = lock.try_lock().unwrap();
        let mut throttle = Throttle::new(lock.clone());
        let mut waits = |reads, batch_began| {
            (0..reads).any(|_| {
                throttle.batch_began = batch_began;
                throttle.count_read().now_or_never().is_none()
            })
        };
        let fast = Instant::now() + Duration::from_secs(3600);
        assert!(!waits(FREE_READS, fast));
        assert!(!waits(FREE_READS, Instant::now() - SLOW_BATCH));
        assert!(waits(READS_PER_PAUSE, fast));
    }
}
