//! The memory behind a sandbox's scratch directories and in-memory layers.
//!
//! A file in a tmpfs counts against the memory limit, outlives its writer and cannot be reclaimed.
//! So under a limit, neither the scratch directories nor a layer may take the room of the shell that
//! deletes their files.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use execd_sys::IoContext;

use super::mounting::{allow_setuid, clone_tree, detach, new_filesystem, open_exact, place, tmpfs};
use crate::config::SandboxConfig;

/// `/tmp`, `/var/tmp`, `/dev/shm`, `/run` and the home directory.
const DIRECTORIES: u64 = 5;
/// An inode takes about 1 KiB of memory that the size does not count, so this adds at most a quarter.
const BYTES_PER_INODE: u64 = 4096;
/// Ample memory for a shell and `rm`.
const SHELL_BYTES: u64 = 32 << 20;
/// Before Linux 6.15, only an attached mount can be cloned. Nothing else is mounted here yet.
const STAGING: &str = "/dev/pts";

pub struct Scratch {
    max_bytes: u64,
    has_memory_limit: bool,
    allows_setuid: bool,
    /// One tmpfs for all the directories, if one each could hold too much.
    shared: Option<OwnedFd>,
    made: usize,
}

impl Scratch {
    pub fn new(config: &SandboxConfig) -> io::Result<Self> {
        let total = config.limits.memory_bytes.map(|memory| memory / 2);
        let max_bytes = config.scratch_bytes;
        let mut shared = None;
        if total.is_some_and(|total| max_bytes.saturating_mul(DIRECTORIES) > total) {
            let memory = tmpfs_with_inode_limit("700", max_bytes)?;
            place(&memory, Path::new(STAGING))?;
            shared = Some(memory);
        }
        Ok(Self {
            max_bytes,
            has_memory_limit: total.is_some(),
            allows_setuid: config.container,
            shared,
            made: 0,
        })
    }

    /// An empty directory, as a detached mount.
    pub fn directory(&mut self, mode: u32) -> io::Result<OwnedFd> {
        let directory = self.make(mode)?;
        if self.allows_setuid {
            allow_setuid(&directory)?;
        }
        Ok(directory)
    }

    fn make(&mut self, mode: u32) -> io::Result<OwnedFd> {
        if self.shared.is_none() {
            let make = if self.has_memory_limit { tmpfs_with_inode_limit } else { tmpfs };
            return make(&format!("{mode:o}"), self.max_bytes);
        }
        self.made += 1;
        let path = Path::new(STAGING).join(self.made.to_string());
        fs::create_dir(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        clone_tree(open_exact(&path)?, false)
    }

    /// This must come before `/dev/pts` is mounted.
    pub fn finish(self) -> io::Result<()> {
        self.shared.as_ref().map_or(Ok(()), detach)
    }
}

/// The tmpfs for an in-memory layer. A workspace may need most of the memory, so it gets the whole
/// limit less `SHELL_BYTES`.
pub fn layer_memory(max_bytes: u64, memory_limit: Option<u64>) -> io::Result<OwnedFd> {
    match memory_limit {
        Some(memory) => tmpfs_with_inode_limit("700", max_bytes.min(memory - SHELL_BYTES.min(memory / 4))),
        None => tmpfs("700", max_bytes),
    }
}

fn tmpfs_with_inode_limit(mode: &str, max_bytes: u64) -> io::Result<OwnedFd> {
    /// Room for the mount points and the overlay's own files, however small the size.
    const MIN_INODES: u64 = 64;
    let inodes = (max_bytes / BYTES_PER_INODE).clamp(MIN_INODES, u32::MAX.into()).to_string();
    let size = max_bytes.clamp(1, 1 << 60).to_string();
    new_filesystem("tmpfs", &[("mode", mode), ("size", &size), ("nr_inodes", &inodes)])
        .context("mount a tmpfs")
}
