//! What follows from a memory limit on the daemon's container. Everything here blocks.

use execd_actors::Sessions;
use execd_bwrap::container::{dies_with_its_children, memory_limit};
use execd_conf::{Settings, Size, Sources};
use rustix::fs::{FsWord, statfs};

const TMPFS_MAGIC: FsWord = 0x0102_1994;

/// The container's limit, if stored layers count against it.
fn limit_on_layers(settings: &Settings) -> Option<u64> {
    // The directory may not have been made yet.
    let filesystem = settings.upper_root.ancestors().find_map(|path| statfs(path).ok())?;
    (filesystem.f_type == TMPFS_MAGIC).then(memory_limit)?
}

/// Lowers the caps that no source sets, so that layers in memory meet their quota before the OOM killer.
pub fn fit_default_caps(sources: &Sources, settings: &mut Settings) {
    let Some(limit) = limit_on_layers(settings) else { return };
    for (key, cap, most) in [
        ("upper_max_bytes", &mut settings.upper_max_bytes, limit / 4),
        ("upper_total_max_bytes", &mut settings.upper_total_max_bytes, limit / 2),
    ] {
        if !sources.is_set(key) {
            *cap = Size(cap.0.min(most));
        }
    }
}

/// The ways in which sessions can use up the container's memory.
pub fn warnings(settings: &Settings, sessions: &Sessions) -> Vec<String> {
    let capabilities = sessions.capabilities();
    let Some(limit) = memory_limit().filter(|_| capabilities.available().is_ok()) else { return Vec::new() };
    let mut warnings = Vec::new();
    if limit_on_layers(settings).is_some() {
        warnings.push(format!(
            "upper_root is a tmpfs, so layers count against the memory limit of {limit} bytes and go with the \
             container; upper_max_bytes is {} and upper_total_max_bytes is {}",
            settings.upper_max_bytes.0, settings.upper_total_max_bytes.0
        ));
    }
    if capabilities.memory_limit.is_err() {
        warnings.push(format!(
            "sessions have no cgroups, so one can use up the memory limit of {limit} bytes that all share; \
             in a container, set claim_cgroup and session_memory"
        ));
    }
    if dies_with_its_children() {
        let danger =
            "memory.oom.group is set, so at the memory limit the kernel kills the daemon and every session";
        warnings.push(format!("{danger}; in a container, set claim_cgroup"));
    }
    warnings
}
