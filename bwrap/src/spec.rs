//! What a sandbox is made of.

use std::path::PathBuf;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::Limits;

/// Where a sandbox finds the files that the daemon hands to its shells.
pub const RUNTIME_DIR: &str = "/run/execd";

/// What is fixed when a sandbox starts. Mounts come later, in an [`Attachment`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub share_net: bool,
    pub share_tmp: bool,
    pub identity: Identity,
    /// The host directory that shows through the session's discardable home.
    pub home: Option<PathBuf>,
    /// Size of each private scratch directory; 0 leaves it to the kernel. Under a memory limit it is
    /// at most half of that, and the directories share it if they could hold more together.
    pub scratch_bytes: u64,
    pub limits: Limits,
}

/// Who the workload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// Whether the ids exist only in a user namespace, where they stand for the daemon's own.
    pub mapped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadWrite,
    ReadOnly,
    CopyOnWrite,
}

/// Where an overlay keeps its changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Upper {
    Memory {
        max_bytes: u64,
    },
    /// A host directory that holds `upper` and `work`.
    Disk(PathBuf),
}

/// What an overlay has above its workspace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers {
    pub upper: Upper,
    /// Newest first.
    pub frozen: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Bind {
        writable: bool,
    },
    /// An overlay does not show what is mounted inside its lower directory, so `nested` lists
    /// those mount points, to be shown read-only.
    Overlay {
        layers: Layers,
        nested: Vec<PathBuf>,
    },
}

/// One host path made visible in a sandbox. Both paths are free of symlinks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub host_path: PathBuf,
    pub target: PathBuf,
    pub source: Source,
}

/// The part of a sandbox that is bound late.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// In any order; shallow targets are mounted first.
    pub mounts: Vec<Mount>,
    /// Paths to cover with an empty directory or file. A mount may lie inside one.
    pub masks: Vec<PathBuf>,
    /// Symlinks, as link and target, to recreate where a private directory hides them.
    pub links: Vec<(PathBuf, PathBuf)>,
}

/// Marks the processes of one run.
///
/// A shell sets it as its soft limit on file locks. Linux has not enforced that limit since 2.4.25,
/// yet every descendant inherits it, through `setsid`, double forks and cleared environments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    limit: u64,
    start_tick: u64,
}

/// Large, so that the limit would be harmless if it were enforced.
const LOWEST_TAG: u64 = 1 << 30;

impl Tag {
    /// For a run that is about to start.
    pub fn new(serial: u64) -> Self {
        Self::starting_now(LOWEST_TAG + serial % LOWEST_TAG)
    }

    /// For the host, where only a random `start` keeps one session's tags apart from another's.
    pub fn on_host(start: u64, serial: u64) -> Self {
        Self::starting_now((1 << 61) + start % (1 << 61) + serial)
    }

    fn starting_now(limit: u64) -> Self {
        let now = clock_gettime(ClockId::Boottime);
        let rate = procfs::ticks_per_second();
        let start_tick = now.tv_sec.unsigned_abs() * rate + now.tv_nsec.unsigned_abs() * rate / 1_000_000_000;
        Self { limit, start_tick }
    }

    pub fn limit(self) -> u64 {
        self.limit
    }

    /// When the run began, in the unit of a process's start time.
    pub(crate) fn start_tick(self) -> u64 {
        self.start_tick
    }

    /// Whether this limit could be some run's tag.
    pub(crate) fn is_tag(limit: u64) -> bool {
        limit >= LOWEST_TAG
    }
}
