//! The mounts that every sandbox has, beyond those that the isolator made.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::attach::Mounts;
use super::mounting::{clone_tree, open_exact, place, set_read_only, tmpfs};
use crate::{Base, Context, RUNTIME_DIR, descriptor_path, sys};

/// Room for the shell-state snapshots that are being written.
const OUTBOUND_BYTES: u64 = 64 << 20;

pub struct Fixtures {
    pub home: PathBuf,
    pub inbound: OwnedFd,
    pub outbound: OwnedFd,
}

pub fn inbound_path() -> PathBuf {
    Path::new(RUNTIME_DIR).join("in")
}

pub fn outbound_path() -> PathBuf {
    Path::new(RUNTIME_DIR).join("out")
}

/// `owner` is the uid and gid that the workload's files have in init's view.
pub fn install(mounts: &Mounts, base: &Base, owner: (u32, u32)) -> io::Result<Fixtures> {
    protect_kernel_files().step("make /proc and /dev read-only (Linux 5.12 is needed)")?;
    if fs::canonicalize("/var/tmp").is_ok_and(|real| real == Path::new("/var/tmp")) {
        place(&tmpfs("1777", base.scratch_bytes)?, Path::new("/var/tmp")).step("mount /var/tmp")?;
    }

    // The daemon keeps a writable handle on what the workload sees read-only.
    let shown = tmpfs("755", 0)?;
    place(&shown, &inbound_path())?;
    let inbound = clone_tree(&shown, false)?;
    set_read_only(&shown, false)?;
    let outbound = tmpfs("777", OUTBOUND_BYTES)?;
    place(&outbound, &outbound_path())?;

    let home = match &base.home {
        Some(home) if mounts.overlay_home(home, base.scratch_bytes).is_ok() => home.clone(),
        _ => empty_home(base.scratch_bytes, owner).step("make a home directory")?,
    };
    Ok(Fixtures { home, inbound, outbound })
}

/// Root needs no capability to write to `/proc/sys`, or to chmod the host's `/dev/null` through
/// its bind. Devices and descriptor links work as usual on a read-only mount.
fn protect_kernel_files() -> io::Result<()> {
    for path in ["/proc", "/dev"] {
        set_read_only(open_exact(Path::new(path))?, true)?;
    }
    for path in ["/dev/pts", "/dev/shm"] {
        sys::set_mount_flags(open_exact(Path::new(path))?, 0, libc::MOUNT_ATTR_RDONLY, false)?;
    }
    Ok(())
}

fn empty_home(max_bytes: u64, (uid, gid): (u32, u32)) -> io::Result<PathBuf> {
    let (path, home) = (Path::new(RUNTIME_DIR).join("home"), tmpfs("700", max_bytes)?);
    std::os::unix::fs::chown(descriptor_path(&home), Some(uid), Some(gid))?;
    place(&home, &path)?;
    Ok(path)
}
