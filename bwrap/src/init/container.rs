//! `/proc`, `/sys`, `/dev` and the network settings of the container profile, which follow Docker's.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use execd_sys::fd::fd_path;
use execd_sys::fs::set_mount_flags;
use execd_sys::{Failure, IoContext};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::attach::mask;
use super::mounting::{clone_tree, new_filesystem, open_exact, place, place_on, set_read_only};
use crate::fork_server::make_devices;

/// These describe the host, or other users' work.
const MASKED: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];

/// The masks make up for any that the host's `/sys` had.
pub fn mount_masked_sys() -> io::Result<()> {
    mount_sys().context("mount /sys")?;
    mask_under("/sys")
}

pub fn mask_under(directory: &str) -> io::Result<()> {
    for path in MASKED.into_iter().filter(|path| path.starts_with(directory)) {
        let cover = mask(Path::new(path)).context(format_args!("hide {path}"))?;
        cover.iter().try_for_each(|cover| set_read_only(cover, false))?;
    }
    Ok(())
}

/// A new sysfs lists the sandbox's own network, and lacks what the host has mounted in it, such as debugfs.
fn mount_sys() -> io::Result<()> {
    let sys = match new_filesystem("sysfs", &[]) {
        // Without root, only a network's owner may mount one. The host's is read-only, and the
        // workload may read no more of it than the daemon's user.
        Err(error) if Failure::from(&error).errno == Some(libc::EPERM) => return Ok(()),
        made => made?,
    };
    set_mount_flags(&sys, libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOEXEC, 0, false)?;
    // Runtimes read their memory and CPU limits there.
    let path = Path::new("/sys/fs/cgroup");
    let cgroups = open_exact(path).ok().map(|cgroups| clone_tree(cgroups, true)).transpose()?;
    // In a user namespace the host's mounts cannot be removed, only covered.
    let _ = unmount("/sys", UnmountFlags::DETACH);
    match open_exact(Path::new("/sys")) {
        // The smallest hosts have none.
        Err(Errno::NOENT) => return Ok(()),
        point => place_on(sys, point?)?,
    }
    cgroups.iter().try_for_each(|cgroups| place(cgroups, path))
}

/// Root may add to a container's `/dev`, as a syslog daemon does. This comes before any mount in it.
pub fn mount_dev() -> io::Result<()> {
    let (devices, binds) = make_devices()?;
    unmount("/dev", UnmountFlags::DETACH)?;
    place(&devices, Path::new("/dev"))?;
    for (name, device) in binds {
        place(&device, &Path::new("/dev").join(name))?;
    }
    // Init opens this for the processes that it starts. A mount point cannot be replaced by a symlink.
    mount_bind("/dev/null", "/dev/null")?;
    match new_filesystem("mqueue", &[]) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => Ok(()),
        queues => place(&queues?, Path::new("/dev/mqueue")),
    }
}

/// Lets every user of a private network bind low ports and ping. It takes `CAP_NET_ADMIN`.
pub fn open_network_to_users() -> io::Result<()> {
    let proc = new_filesystem("proc", &[]).context("mount a new /proc")?;
    let set = |name: &str, value: &str| fs::write(fd_path(&proc).join("sys/net/ipv4").join(name), value);
    set("ip_unprivileged_port_start", "0").context("open the low ports")?;
    // In a user namespace, both ends must be mapped, and to ids in the same order.
    set("ping_group_range", "0 2147483647").or_else(|_| set("ping_group_range", "0 0")).context("allow ping")
}

/// Keeps a container's other users away from the files through which the daemon drives the shells of `uid`.
/// The group stays the daemon's.
pub fn reserve_for(spool: &OwnedFd, uid: u32) -> io::Result<()> {
    chown(fd_path(spool), Some(uid), None)?;
    fs::set_permissions(fd_path(spool), Permissions::from_mode(0o770))
}
