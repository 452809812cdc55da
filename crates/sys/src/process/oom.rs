//! Makes the kernel's OOM killer choose a workload before the daemon.
//!
//! A score counts thousandths of the memory. With half of that added, the daemon comes last unless it holds half
//! itself, and a program that holds more than half still comes before an idle shell.

use std::ffi::CStr;
use std::sync::LazyLock;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

const OWN_FILE: &CStr = c"/proc/self/oom_score_adj";
const PENALTY: i32 = 500;
const MAX_ADJUSTMENT: i32 = 1000;

/// The `oom_score_adj` of workloads, as text. Raising one takes no privilege.
pub struct WorkloadScore(String);

impl WorkloadScore {
    /// It follows from the adjustment that this process has at the first call, which blocks.
    pub fn get() -> &'static Self {
        static SCORE: LazyLock<WorkloadScore> = LazyLock::new(|| {
            let own = std::fs::read_to_string(&*OWN_FILE.to_string_lossy()).unwrap_or_default();
            WorkloadScore((own.trim().parse().unwrap_or(0) + PENALTY).min(MAX_ADJUSTMENT).to_string())
        });
        &SCORE
    }

    /// Makes only plain system calls. It fails in a process that is neither root nor dumpable.
    pub fn apply_to_self(&self) -> Result<(), Errno> {
        let file = rustix::fs::open(OWN_FILE, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        rustix::io::write(file, self.0.as_bytes()).map(drop)
    }

    pub fn apply_to(&self, pid: Pid) -> std::io::Result<()> {
        std::fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_pid()), &self.0)
    }
}
