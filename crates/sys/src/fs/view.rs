//! A sandbox's filesystem, as open directories.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Fds of the filesystem as the workload sees it.
pub struct View {
    pub root: OwnedFd,
    /// The root of each workspace and bind, in the order of the mount plan.
    pub mounts: Vec<OwnedFd>,
    /// The tmpfs of each overlay whose layer is in memory, by its index in `mounts`.
    pub memory: HashMap<usize, OwnedFd>,
}

impl View {
    /// `mounts` holds the root, each mount, and then the tmpfs of each mount that `in_memory` lists.
    pub fn new(in_memory: Vec<usize>, mut mounts: Vec<OwnedFd>) -> io::Result<Self> {
        let count = mounts.len().checked_sub(in_memory.len()).filter(|count| *count > 0);
        let count = count.ok_or_else(|| io::Error::other("the sandbox sent too few of its mounts"))?;
        let memory = in_memory.into_iter().zip(mounts.split_off(count)).collect();
        Ok(Self { root: mounts.remove(0), mounts, memory })
    }
}

/// Something that has a view, such as a sandbox.
pub trait HasView: Send + Sync {
    fn view(&self) -> io::Result<Arc<View>>;
}
