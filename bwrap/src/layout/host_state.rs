//! Follows what a sandbox copies from the host when it starts: its mounts, and the files that name hosts and users.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use execd_sys::accounts::{GROUP, PASSWD};
use execd_sys::fs::lookup::{self, RemoteMounts};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::engine_mounts;
use crate::init::etc::{HOSTS, RESOLVER};
use crate::mount_table::{MountIdentity, MountTable};

/// The inode and ctime of each file of which a sandbox may show a copy.
type EtcVersion = [Option<(u64, i64, i64)>; 4];

#[derive(Clone)]
pub struct HostState {
    pub mounts: Arc<MountTable>,
    /// Grows with every change.
    pub epoch: u64,
    /// The epoch of the last change that was not to a container engine's mounts.
    pub common_epoch: u64,
    shown_mounts: Arc<[MountIdentity]>,
    remote_mounts: Arc<RemoteMounts>,
    etc: EtcVersion,
    /// Set when the kernel has reported a change to the mounts, which it does only once.
    is_outdated: bool,
}

impl HostState {
    fn new(mounts: Arc<MountTable>, etc: EtcVersion, epoch: u64) -> Self {
        let shown_mounts = mounts.identities().into();
        let remote_mounts = mounts.remote_mounts().into();
        Self { mounts, epoch, common_epoch: epoch, shown_mounts, remote_mounts, etc, is_outdated: false }
    }

    /// The oldest epoch in which a sandbox that mounts these paths of the host would have been the same as now.
    pub fn epoch_for(&self, mut paths: impl Iterator<Item = impl AsRef<Path>>) -> u64 {
        if paths.any(|path| engine_mounts::overlaps(path.as_ref())) { self.epoch } else { self.common_epoch }
    }
}

pub struct HostWatcher {
    /// Polls as urgent when the mount table changes.
    changes: Option<File>,
    state: Mutex<HostState>,
}

impl HostWatcher {
    /// Without `/proc` this knows no mounts. No sandbox starts there either, and the probe says so.
    pub fn new() -> Self {
        let changes = File::open(MountTable::PATH).ok();
        let mounts = Arc::new(MountTable::read().unwrap_or_default());
        Self { changes, state: Mutex::new(HostState::new(mounts, etc_version(), 0)) }
    }

    fn note_mount_changes(&self, state: &mut HostState) {
        let is_urgent =
            |file| poll(&mut [PollFd::new(file, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0);
        state.is_outdated |= self.changes.as_ref().is_some_and(is_urgent);
    }

    /// The result of `work` on the present state, unless that state or one of its look-ups would block.
    pub fn without_blocking<T>(&self, work: impl FnOnce(HostState) -> T) -> Option<T> {
        let state = {
            // Whoever holds the lock for long is reading a new state.
            let mut state = self.state.try_lock()?;
            self.note_mount_changes(&mut state);
            (!state.is_outdated).then(|| state.clone())?
        };
        lookup::without_blocking(state.remote_mounts.clone(), || {
            (etc_version() == state.etc).then(|| work(state))
        })?
    }

    /// This blocks.
    pub fn state(&self) -> HostState {
        let etc = etc_version();
        let mut state = self.state.lock();
        self.note_mount_changes(&mut state);
        if state.is_outdated || etc != state.etc {
            let mounts = MountTable::read().map(Arc::new);
            let is_known = mounts.is_ok();
            let mut new =
                HostState::new(mounts.unwrap_or_else(|_| state.mounts.clone()), etc, state.epoch + 1);
            if is_known && (&new.shown_mounts, new.etc) == (&state.shown_mounts, state.etc) {
                new.common_epoch = state.common_epoch;
            }
            *state = new;
        }
        state.clone()
    }

    /// Notes that the host's mounts were copied at some time after `epoch` was read. If they have changed
    /// since, the copy may hold one that came and went. This blocks.
    pub fn note_copy(&self, epoch: u64) {
        if self.state().epoch != epoch {
            let mut state = self.state.lock();
            state.common_epoch = state.epoch;
        }
    }
}

fn etc_version() -> EtcVersion {
    let version =
        |path| lookup::metadata(path).map(|meta| (meta.ino(), meta.ctime(), meta.ctime_nsec())).ok();
    [RESOLVER, HOSTS, PASSWD, GROUP].map(version)
}
