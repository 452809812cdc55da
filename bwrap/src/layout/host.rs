//! What the daemon knows of the host: its present state, and which files are the daemon's own.

use std::io;
use std::path::{Path, PathBuf};

use tokio::task::block_in_place;

use super::host_state::{HostState, HostWatcher};
use super::{all_aliases, relative_to};
use crate::fork_server::Launch;

pub struct Host {
    /// The daemon's own files, which no session may see.
    private: Vec<PathBuf>,
    watcher: HostWatcher,
}

/// The host as of one moment.
pub struct HostView<'a> {
    pub(super) private: &'a [PathBuf],
    pub(super) state: HostState,
}

impl Host {
    /// This blocks.
    pub fn new(private: Vec<PathBuf>) -> Self {
        Self { private, watcher: HostWatcher::new() }
    }

    /// Runs `work` without blocking the runtime: at once if the kernel has all its paths cached, and otherwise
    /// again where it may wait. So `work` must block only through `lookup`.
    pub fn inspect<T>(&self, work: impl Fn(&HostView) -> T) -> T {
        self.try_inspect(&work).unwrap_or_else(|| block_in_place(|| work(&self.view(self.watcher.state()))))
    }

    /// As `inspect`, but gives up if `work` would have to wait.
    pub fn try_inspect<T>(&self, work: impl FnOnce(&HostView) -> T) -> Option<T> {
        self.watcher.without_blocking(|state| work(&self.view(state)))
    }

    fn view(&self, state: HostState) -> HostView<'_> {
        HostView { private: &self.private, state }
    }

    /// Starts a sandbox that sees the host's mounts as of `epoch` or later. Also returns the mount points in
    /// `home`. This blocks.
    pub(crate) fn launch(
        &self,
        epoch: u64,
        home: Option<&Path>,
        launch: impl FnOnce(u64) -> io::Result<Launch>,
    ) -> io::Result<(Launch, Vec<PathBuf>)> {
        let state = self.watcher.state();
        let launch = launch(epoch.max(state.epoch_for(self.private.iter().map(AsRef::as_ref).chain(home))))?;
        if launch.is_from_new_template {
            self.watcher.note_copy(state.epoch);
        }
        Ok((launch, home.map(|home| state.mounts.children(home)).unwrap_or_default()))
    }

    /// The paths inside `workspace`, relative to it, that a commit must leave alone right now. This blocks.
    pub fn protected(&self, workspace: &Path) -> Vec<PathBuf> {
        let mounts = self.watcher.state().mounts;
        relative_to(workspace, mounts.children(workspace).iter().chain(&all_aliases(&mounts, &self.private)))
    }
}
