//! The program of the fork server and of init, as a file through which it cannot be changed.
//!
//! A workload decides what init runs for it, for instance with a script that begins with
//! `#!/proc/self/exe`. That process's `/proc/PID/exe` then names the file that init was started from,
//! and root could change its mode, its owner or its capabilities.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::init::mounting::{bind, open_exact, set_read_only, tmpfs};

const RUNNING: &str = "/proc/self/exe";

/// Moves the process into a new mount namespace, in which the other functions may mount.
pub fn prepare() -> io::Result<()> {
    open_exact(Path::new("/")).context("use openat2 (Linux 5.12 is needed)")?;
    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")
}

/// A file with these bytes, alone on its filesystem.
pub fn from_bytes(program: &[u8]) -> io::Result<OwnedFd> {
    let memory = tmpfs("755", 0)?;
    let path = fd_path(&memory).join("execd-init");
    let mut file = File::create_new(&path)?;
    file.write_all(program)?;
    file.set_permissions(fs::Permissions::from_mode(0o555))?;
    drop(file);
    set_read_only(&memory, false)?;
    Ok(File::open(path)?.into())
}

/// The program that this process runs.
pub fn running() -> io::Result<OwnedFd> {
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
