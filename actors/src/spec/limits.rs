//! Checks a session's resource limits, and fills in the configured ones.

use execd_bwrap::Limits;
use execd_conf::Settings;

/// Below these, a shell cannot start and run a command.
const MIN_MEMORY_BYTES: u64 = 8 << 20;
const MIN_PIDS: u32 = 2;
/// The kernel's own bounds.
const MAX_PIDS: u32 = 1 << 22;
const MIN_CPUS: f64 = 0.01;
const MAX_CPUS: f64 = 8192.0;

/// Each limit is the given one, or else the setting's. Zero means none.
pub fn limits(
    settings: &Settings,
    memory_bytes: Option<u64>,
    cpus: Option<f64>,
    pids: Option<u32>,
) -> Result<Limits, String> {
    let memory_bytes =
        memory_bytes.or(settings.session_memory.map(|size| size.0)).filter(|bytes| *bytes != 0);
    let cpus = cpus.or(settings.session_cpus).filter(|cpus| *cpus != 0.0);
    let pids = pids.or(settings.session_pids).filter(|pids| *pids != 0);
    if memory_bytes.is_some_and(|bytes| bytes < MIN_MEMORY_BYTES) {
        return Err(format!("a memory limit must be at least {MIN_MEMORY_BYTES} bytes"));
    }
    if cpus.is_some_and(|cpus| !(MIN_CPUS..=MAX_CPUS).contains(&cpus)) {
        return Err(format!("a cpus limit must be from {MIN_CPUS} to {MAX_CPUS}"));
    }
    if pids.is_some_and(|pids| !(MIN_PIDS..=MAX_PIDS).contains(&pids)) {
        return Err(format!("a pids limit must be from {MIN_PIDS} to {MAX_PIDS}"));
    }
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "its range was just checked")]
    let millicpus = cpus.map(|cpus| (cpus * 1000.0).round() as u32);
    Ok(Limits { memory_bytes, millicpus, pids })
}
