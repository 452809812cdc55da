//! The cgroup that a container engine has put the daemon in. Everything here blocks.

use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fs::set_mount_flags;
use procfs::process::Process;

use super::delegate::OWN_LEAF;
use super::discover::own_directory;

/// With 1 in this v2 file, the OOM killer ends every process of the group at once. The kubelet sets it.
const OOM_GROUP: &str = "memory.oom.group";
/// v1 writes "no limit" as a number just below 2^63.
const MAX_REAL_LIMIT: u64 = 1 << 62;

/// Makes the read-only mounts of its own cgroups writable, and has the OOM killer end single processes. The first takes
/// `CAP_SYS_ADMIN`. Call it before `Cgroups::find`.
pub fn claim() -> io::Result<()> {
    let mounts = Process::myself().and_then(|myself| myself.mountinfo()).map_err(io::Error::other)?;
    for mount in mounts {
        let is_cgroup = matches!(&*mount.fs_type, "cgroup" | "cgroup2");
        // With the host's cgroup namespace, a mount may show the host's whole tree.
        if is_cgroup && mount.mount_options.contains_key("ro") && holds_daemon(&mount.mount_point) {
            fs::File::open(&mount.mount_point)
                .and_then(|top| set_mount_flags(top, 0, libc::MOUNT_ATTR_RDONLY, false))
                .context(format_args!("make {:?} writable", mount.mount_point))?;
        }
    }
    match own_directory(None).filter(|group| is_killed_whole(group)) {
        Some(group) => fs::write(group.join(OOM_GROUP), "0").context(format_args!("clear {OOM_GROUP}")),
        None => Ok(()),
    }
}

fn holds_daemon(group: &Path) -> bool {
    let own_pid = std::process::id().to_string();
    [group.into(), group.join(OWN_LEAF)].iter().any(|group: &PathBuf| {
        fs::read_to_string(group.join("cgroup.procs"))
            .is_ok_and(|pids| pids.lines().any(|pid| pid == own_pid))
    })
}

/// The lowest memory limit on the daemon and its children together.
pub fn memory_limit() -> Option<u64> {
    let limit = |file: PathBuf| fs::read_to_string(file).ok()?.trim().parse().ok();
    let files = memory_groups()
        .into_iter()
        .flat_map(|group| ["memory.max", "memory.limit_in_bytes"].map(|name| group.join(name)));
    files.filter_map(limit).filter(|bytes| *bytes < MAX_REAL_LIMIT).min()
}

/// Whether reaching that limit would kill the daemon along with the process at fault.
pub fn dies_with_its_children() -> bool {
    memory_groups().iter().any(|group| is_killed_whole(group))
}

fn is_killed_whole(group: &Path) -> bool {
    fs::read_to_string(group.join(OOM_GROUP)).is_ok_and(|flag| flag.trim() == "1")
}

/// The daemon's group for memory, and those above it that it can see.
fn memory_groups() -> Vec<PathBuf> {
    let own = own_directory(Some("memory")).or_else(|| own_directory(None));
    let ancestors = own.iter().flat_map(|own| own.ancestors());
    ancestors.take_while(|group| group.join("cgroup.procs").exists()).map(Into::into).collect()
}
