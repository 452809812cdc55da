//! How much processor time and memory a sandbox uses.

use std::time::{Duration, Instant, SystemTime};

use execd_bwrap::Limits;
use tokio::task::spawn_blocking;

use super::sandbox::ManagedSandbox;
use crate::error::Error;

/// A rate over less time than this would be mostly noise.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

pub struct Load {
    pub limits: Limits,
    /// How many processors it has kept busy since the last reading, or else since its start.
    pub busy_cpus: f64,
    pub memory_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct CpuSample {
    at: Instant,
    used: Duration,
    busy_cpus: f64,
}

impl ManagedSandbox {
    pub async fn load(&self) -> Result<Load, Error> {
        let session = self.created_session()?;
        let sandbox = session.keep_active().await?.sandbox().clone();
        let (used, memory_bytes) = spawn_blocking(move || sandbox.cpu_time_and_memory()).await?;
        let mut last = self.cpu_sample.lock();
        let (interval, before) = match *last {
            Some(sample) => (sample.at.elapsed(), sample.used),
            None => {
                (SystemTime::now().duration_since(session.created_at()).unwrap_or_default(), Duration::ZERO)
            }
        };
        let sample = match last.filter(|_| interval < MIN_INTERVAL) {
            Some(recent) => recent,
            None => {
                let busy_cpus = used.saturating_sub(before).div_duration_f64(interval.max(MIN_INTERVAL));
                *last.insert(CpuSample { at: Instant::now(), used, busy_cpus })
            }
        };
        Ok(Load { limits: session.spec().limits, busy_cpus: sample.busy_cpus, memory_bytes })
    }
}
