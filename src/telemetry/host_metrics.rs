//! The host's CPU and memory use. CPU use is a difference between two readings, so a task takes one
//! every second and no request waits for it.

use std::io;
use std::time::Duration;

use execd_actors::Load;
use execd_api::daemon::HostMetrics;
use execd_sys::IoContext;
use procfs::{Current, CurrentSI, KernelStats, Meminfo};
use tokio::sync::watch;

pub const PERIOD: Duration = Duration::from_secs(1);
const MIB: f64 = (1 << 20) as f64;

/// Clock ticks since boot, over all CPUs.
#[derive(Clone, Copy, Default)]
struct Ticks {
    cpus: usize,
    busy: u64,
    idle: u64,
}

impl Ticks {
    fn read() -> Result<Self, String> {
        let KernelStats { total, cpu_time, .. } =
            KernelStats::current().map_err(|error| error.to_string())?;
        // Guest time is part of user time already.
        let optional: u64 = [total.irq, total.softirq, total.steal].into_iter().flatten().sum();
        let busy = total.user + total.nice + total.system + optional;
        Ok(Self { cpus: cpu_time.len(), busy, idle: total.idle + total.iowait.unwrap_or(0) })
    }

    fn percent_since(self, earlier: Self) -> f64 {
        // The iowait count can go backwards.
        let busy = self.busy.saturating_sub(earlier.busy);
        let idle = self.idle.saturating_sub(earlier.idle);
        (busy as f64 * 1e4 / (busy + idle).max(1) as f64).round() / 100.0
    }
}

/// The number of CPUs and their use over the last period, or why those are unknown.
#[derive(Clone)]
pub struct HostSampler(watch::Receiver<Result<(usize, f64), String>>);

impl HostSampler {
    /// During the first period, CPU use is the average since boot.
    pub fn start() -> Self {
        let mut earlier = Ticks::default();
        // The kernel makes these files up from counters, so reading them waits for no device.
        let mut sample = move || {
            Ticks::read().map(|now| (now.cpus, now.percent_since(std::mem::replace(&mut earlier, now))))
        };
        let (publish, latest) = watch::channel(sample());
        tokio::spawn(async move {
            while !publish.is_closed() {
                tokio::time::sleep(PERIOD).await;
                let _ = publish.send(sample());
            }
        });
        Self(latest)
    }

    pub fn snapshot(&self) -> io::Result<HostMetrics> {
        let (cpu_count, cpu_used_pct) =
            self.0.borrow().clone().map_err(io::Error::other).context("read /proc/stat")?;
        let (total, available) = memory_bytes();
        Ok(HostMetrics {
            cpu_count,
            cpu_used_pct,
            mem_total_mib: total as f64 / MIB,
            mem_used_mib: total.saturating_sub(available) as f64 / MIB,
            timestamp: execd_api::unix_milliseconds(),
        })
    }
}

/// A sandbox's use, against its limits or else against all that the `host` has.
pub fn of_sandbox(load: &Load, host: &HostMetrics) -> HostMetrics {
    let millicpus = load.limits.millicpus;
    let cpus = millicpus.map_or(host.cpu_count as f64, |count| f64::from(count) / 1000.0);
    HostMetrics {
        cpu_count: millicpus
            .map_or(host.cpu_count, |count| host.cpu_count.min(count.div_ceil(1000) as usize)),
        cpu_used_pct: ((load.busy_cpus / cpus).min(1.0) * 1e4).round() / 100.0,
        mem_total_mib: load.limits.memory_bytes.map_or(host.mem_total_mib, |bytes| bytes as f64 / MIB),
        mem_used_mib: load.memory_bytes as f64 / MIB,
        timestamp: host.timestamp,
    }
}

/// The total, and how much of it programs could still get.
pub fn memory_bytes() -> (u64, u64) {
    if let Ok(memory) = Meminfo::current() {
        return (memory.mem_total, memory.mem_available.unwrap_or(memory.mem_free));
    }
    // An emulated kernel may leave out lines that the parser requires.
    let system = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "these counts are 32 bits wide on some targets")]
    let bytes = |count| u64::from(count) * u64::from(system.mem_unit);
    (bytes(system.totalram), bytes(system.freeram + system.bufferram))
}
