//! This program, as a file through which it cannot be changed.
//!
//! A workload decides what init runs for it, for instance with a script that begins with
//! `#!/proc/self/exe`. That process's `/proc/PID/exe` then names the file that init was started from,
//! and root could change its mode, its owner or its capabilities.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::init::mounting::{bind, open_exact};

const RUNNING: &str = "/proc/self/exe";

/// This moves the process into a new mount namespace.
pub fn open() -> io::Result<OwnedFd> {
    open_exact(Path::new("/")).context("use openat2 (Linux 5.12 is needed)")?;
    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
    let identity = |path: &Path| fs::metadata(path).map(|meta| (meta.dev(), meta.ino())).ok();
    let running = Path::new(RUNNING);
    match fs::read_link(running).and_then(|path| bind(&path, false, false)) {
        Ok(mount) if identity(&fd_path(&mount)) == identity(running) => Ok(mount),
        // An upgrade has replaced the file, so no path leads to it.
        _ => sealed_copy().context("copy this program into memory"),
    }
}

fn sealed_copy() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 refuse EXEC, and later ones may need it.
    let made = memfd_create("execd", flags | MemfdFlags::EXEC).or_else(|_| memfd_create("execd", flags));
    let mut copy = File::from(made?);
    io::copy(&mut File::open(RUNNING)?, &mut copy)?;
    fcntl_add_seals(&copy, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(copy.into())
}
