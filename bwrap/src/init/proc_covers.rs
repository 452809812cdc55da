//! Lets a workload write to its processes' own files in `/proc`, and to nothing else there.
//!
//! `pthread_setname_np` writes to `/proc/self/task/<tid>/comm`, so the mount must be writable. All else
//! in it belongs to the host's kernel. Root needs no capability to write to `/proc/sys`, nor to change
//! the mode of a file such as `/proc/meminfo`, which the kernel then shows in every `/proc`.
//!
//! Each pid namespace has a `/proc` of its own, so the template cannot hold these mounts. Nor can they wait
//! until the shell has started: a directory that it had opened by then would stay uncovered.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fs::set_mount_flags;
use rustix::io::Errno;
use rustix::mount::mount_bind;
use rustix::process::{chdir, fchdir};

use super::mounting::{open_exact, set_read_only};

/// Mounts the entries of `/proc` on themselves, read-only. Init is the only process yet, so its own
/// directory is among them. `workload_uid` is in init's view.
pub fn install(workload_uid: u32) -> io::Result<()> {
    let install = || {
        let proc = &open_exact(Path::new("/proc"))?;
        // A bind takes the flags of its source, which saves a call for each.
        set_read_only(proc, false)?;
        // Anyone else can neither write to a file at the top nor change its mode.
        let owns_files = fs::metadata("/proc/uptime")?.uid() == workload_uid;
        // There are about fifty, and the bare names are quicker to look up.
        fchdir(proc)?;
        for entry in fs::read_dir(".")? {
            let entry = entry?;
            let kind = entry.file_type()?;
            if kind.is_dir() || owns_files && kind.is_file() {
                let name = entry.file_name();
                match mount_bind(&name, &name) {
                    // A driver has just removed it.
                    Ok(()) | Err(Errno::NOENT) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        }
        chdir("/")?;
        set_mount_flags(proc, 0, libc::MOUNT_ATTR_RDONLY, false)
    };
    install().context("protect the kernel's files in /proc")
}
