//! The mount namespace that every sandbox starts as a copy of: the host's files read-only, a `/dev`, and
//! the files that give the host name.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::set_mount_flags;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{FileType, Mode, OFlags, makedev, mkdirat, mknodat, open, symlinkat};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::umask;

use crate::init::mounting::{bind_flags, clone_tree, open_exact, place_on, tmpfs};
use crate::init::{InitContext, etc};
use crate::mount_table::MountTable;

const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Moves this process into the template.
///
/// Init mounts host paths that the sandbox hides or shows read-only, so a private copy of the host's
/// mount namespace is taken on the way.
pub fn enter(in_user_namespace: bool, is_container: bool) -> io::Result<InitContext> {
    open_exact(Path::new("/")).context("use openat2 (Linux 5.12 is needed)")?;
    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("make the mounts private")?;
    let host_namespace = open("/proc/self/ns/mnt", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;

    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
    let (devices, binds) = make_devices()?;
    // Every sandbox copies these mounts, so the old /dev and those of container engines are unmounted where the kernel allows.
    let _ = unmount("/dev", UnmountFlags::DETACH);
    for point in MountTable::read()?.engine_points() {
        let _ = unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    set_mount_flags(open_exact(Path::new("/"))?, bind_flags(is_container) | libc::MOUNT_ATTR_RDONLY, 0, true)
        .context("make the host's files read-only with mount_setattr (Linux 5.12 is needed)")?;
    place_on(&devices, open_exact(Path::new("/dev"))?).context("mount /dev")?;
    for (name, device) in binds {
        place_on(device, open_exact(&Path::new("/dev").join(name))?).context("mount a device")?;
    }
    // Root needs no capability to chmod a device. Reading and writing one work on a read-only mount.
    set_mount_flags(&devices, libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID, 0, true)?;
    etc::name_template().context("give the host name an address")?;
    Ok(InitContext { host_namespace, in_user_namespace, is_container })
}

/// Also returns the host's own node for each device that cannot be made, to be mounted in its place.
pub fn make_devices() -> io::Result<(OwnedFd, Vec<(&'static str, OwnedFd)>)> {
    let mask = umask(Mode::empty());
    let devices = fill_devices().context("make /dev with fsopen (Linux 5.12 is needed)");
    umask(mask);
    devices
}

fn fill_devices() -> io::Result<(OwnedFd, Vec<(&'static str, OwnedFd)>)> {
    let devices = tmpfs("755", 1 << 20)?;
    let mut binds = Vec::new();
    set_mount_flags(&devices, 0, libc::MOUNT_ATTR_NODEV, false)?;
    for (name, major, minor) in DEVICES {
        if mknodat(
            &devices,
            name,
            FileType::CharacterDevice,
            Mode::from_raw_mode(0o666),
            makedev(major, minor),
        )
        .is_err()
        {
            std::fs::File::create(fd_path(&devices).join(name))?;
            binds.push((name, clone_tree(open_exact(&Path::new("/dev").join(name))?, false)?));
        }
    }
    LINKS.iter().try_for_each(|(name, target)| symlinkat(*target, &devices, *name))?;
    ["pts", "shm"].iter().try_for_each(|name| mkdirat(&devices, *name, Mode::from_raw_mode(0o755)))?;
    Ok((devices, binds))
}
