//! What a sandbox's processes use, whether or not it has cgroups.

use std::time::Duration;

use execd_sys::fd::fd_path;
use procfs::process::all_processes_with_root;

use crate::sandbox::Sandbox;

impl Sandbox {
    /// The processor time so far, and the bytes of memory now. Without a cgroup, a page that several
    /// processes share counts for each. This blocks.
    pub fn cpu_time_and_memory(&self) -> (Duration, u64) {
        let usage = self.group().map(|group| group.usage()).unwrap_or_default();
        if let (Some(cpu), Some(memory)) = (usage.cpu_microseconds, usage.memory_bytes) {
            return (Duration::from_micros(cpu), memory);
        }
        let view = self.view();
        let processes =
            view.iter().flat_map(|view| all_processes_with_root(fd_path(&view.root).join("proc")));
        let (mut ticks, mut pages) = (0, 0);
        for stat in processes.flatten().flat_map(|process| process?.stat()) {
            // Init has reaped the processes that are gone, but is no part of the workload itself.
            ticks += (stat.cutime + stat.cstime).unsigned_abs();
            if stat.pid != 1 {
                ticks += stat.utime + stat.stime;
                pages += stat.rss;
            }
        }
        let cpu = usage.cpu_microseconds.unwrap_or(ticks * 1_000_000 / procfs::ticks_per_second());
        (Duration::from_micros(cpu), usage.memory_bytes.unwrap_or(pages * procfs::page_size()))
    }
}
