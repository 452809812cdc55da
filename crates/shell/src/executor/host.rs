//! The spool and the tags of a shell session on the host.

use std::fs::{self, File, Permissions};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use execd_bwrap::{Cached, Spool};
use execd_sys::IoContext;
use execd_sys::process::{Tag, own_ids};
use tempfile::TempDir;
use uuid::Uuid;

/// Where the spool goes. `/dev/shm` is in memory, and a sandbox cannot see the host's.
const PREFERRED_PARENT: &str = "/dev/shm";
const PREFIX: &str = ".execd-shell-";
/// More than a session will ever use.
const MAX_SERIAL: u64 = 1 << 32;

pub struct HostSpool {
    _directory: TempDir,
    /// Locked for as long as it is in use.
    pub(super) spool: Spool,
    /// Other sessions and other daemons share the host, so tags start at a random point.
    first_tag: u64,
}

impl HostSpool {
    /// Makes the spool in `fallback` if `/dev/shm` cannot be used. This blocks.
    pub fn create(fallback: &Path) -> io::Result<Self> {
        let mut private = tempfile::Builder::new();
        private.prefix(PREFIX).permissions(Permissions::from_mode(0o700));
        let directory = private
            .tempdir_in(PREFERRED_PARENT)
            .or_else(|_| private.tempdir_in(fallback))
            .context(format_args!("make a directory in {PREFERRED_PARENT} or {fallback:?}"))?;
        let handle = File::open(directory.path())?;
        // Where locking fails, as on some network filesystems, it fails in `remove_abandoned` too.
        let _ = handle.try_lock();
        Ok(Self {
            spool: Spool { handle: Cached::pinned(Arc::new(handle.into())), path: directory.path().into() },
            _directory: directory,
            first_tag: Uuid::new_v4().as_u64_pair().1,
        })
    }

    /// Removes the directories of daemons that were killed. This blocks.
    pub fn remove_abandoned(fallback: &Path) {
        let entries = [Path::new(PREFERRED_PARENT), fallback].into_iter().flat_map(fs::read_dir).flatten();
        for entry in entries.flatten() {
            // An empty one may be another daemon's, which is about to lock it.
            if entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.metadata().is_ok_and(|meta| meta.is_dir() && meta.uid() == own_ids().0)
                && fs::read_dir(entry.path()).is_ok_and(|mut files| files.next().is_some())
                && File::open(entry.path()).is_ok_and(|handle| handle.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    /// False once a run or a cleaner has removed the directory.
    pub(super) fn is_intact(&self) -> bool {
        self.spool
            .handle
            .get()
            .is_ok_and(|handle| rustix::fs::fstat(handle).is_ok_and(|stat| stat.st_nlink > 0))
    }

    pub(super) fn tag(&self, serial: u64) -> Tag {
        Tag::on_host(self.first_tag, serial)
    }

    pub(super) fn tags(&self) -> RangeInclusive<Tag> {
        self.tag(0)..=self.tag(MAX_SERIAL)
    }
}
