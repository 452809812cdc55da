//! The mounts that a request does not name but needs: a workspace's git directory, and the caches that
//! inherited variables point to. Each is an overlay whose writes are discarded, as the home's are.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use execd_layers::{Layers, Upper};
use execd_sys::fs::lookup;

use super::{HostView, Layout, Policy, check_target};
use crate::config::{Access, Mount, MountSource, SandboxConfig};
use crate::engine_mounts;
use crate::owner_map::{OwnerMap, host_ids};
use crate::root::Root;

/// The directories that a sandbox shows empty, whatever the host has there.
const PRIVATE: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/dev/shm"];
/// Room for a path and the word before it.
const MAX_POINTER_BYTES: u64 = 8192;

impl HostView<'_> {
    /// Adds the implied mounts to `layout`. `caches` are results of [`usable_cache`]. Returns whether
    /// a workspace lies below the top of a repository, which git must then leave its mount to find.
    pub fn imply(
        &self,
        layout: &mut Layout,
        policy: &Policy,
        config: &SandboxConfig,
        caches: &[PathBuf],
    ) -> bool {
        if config.root != Root::Host {
            return false;
        }
        let mut is_below_top = false;
        let is_hidden = |path: &Path| {
            let is_shared = config.share_tmp && path.starts_with("/tmp");
            !is_shared && PRIVATE.iter().any(|private| path.starts_with(private))
        };
        // What a private directory hides is shown only if the request could have asked for it.
        let may_show = |path: &Path| {
            let allows = |list: &[PathBuf]| {
                list.iter().flat_map(lookup::canonicalize).any(|top| path.starts_with(top))
            };
            !is_hidden(path) || policy.workspaces.is_none_or(allows)
        };
        // The template lacks a container engine's mounts, and so any mount point inside one.
        let targets = layout
            .workspaces
            .iter()
            .map(|mount| &mount.path)
            .chain(layout.binds.iter().map(|bind| &bind.target));
        let targets: Vec<_> =
            targets.filter(|path| engine_mounts::overlaps(path) && !is_hidden(path)).cloned().collect();
        for target in targets {
            if let Some(point) = self.state.mounts.engine_points().find(|point| target.starts_with(point)) {
                layout.add_implied(point.into(), MountSource::Bind { writable: false }, None);
            }
        }
        for (workspace, owners) in layout.workspaces.clone().iter().zip(layout.owner_maps.clone()) {
            let Some(Repository { top, git_directory }) = Repository::around(&workspace.path) else {
                continue;
            };
            if !may_show(&git_directory) || layout.masks.iter().any(|mask| git_directory.starts_with(mask)) {
                continue;
            }
            is_below_top |= top != workspace.path;
            // Without the rest of the work tree, git would take it for deleted.
            let needs_writes = |path: &PathBuf| path.starts_with(&top);
            let mut written = config.home.iter().chain(layout.binds.iter().map(|bind| &bind.target));
            if is_hidden(&top) && may_show(&top) && !written.any(needs_writes) {
                layout.add_implied(top, MountSource::Bind { writable: false }, None);
            }
            if !layout.is_free(&git_directory) {
                continue;
            }
            let is_writable = config.share_tmp && git_directory.starts_with("/tmp");
            if workspace.access != Access::ReadOnly && !is_writable {
                let source = self.discardable(&git_directory, config);
                layout.add_implied(git_directory, source, owners);
            } else if is_hidden(&git_directory) {
                layout.add_implied(git_directory, MountSource::Bind { writable: false }, owners);
            }
        }
        let mut caches = caches.to_vec();
        caches.sort();
        caches.dedup_by(|later, earlier| later.starts_with(earlier));
        for cache in caches {
            let is_writable = config.home.as_ref().is_some_and(|home| cache.starts_with(home))
                || config.share_tmp && cache.starts_with("/tmp");
            if !is_writable {
                let source = self.discardable(&cache, config);
                layout.add_implied(cache, source, None);
            }
        }
        if !layout.implied.is_empty() {
            let paths = layout.implied.iter().map(|mount| &mount.host_path);
            layout.epoch = layout.epoch.max(self.state.epoch_for(paths));
        }
        is_below_top
    }

    fn discardable(&self, directory: &Path, config: &SandboxConfig) -> MountSource {
        // The scratch directories may hold half of the memory already.
        let max_bytes = match config.limits.memory_bytes {
            Some(memory) => config.scratch_bytes.min(memory / 8),
            None => config.scratch_bytes,
        };
        MountSource::Overlay {
            layers: Layers { upper: Upper::Memory { max_bytes }, lower_layers: Vec::new(), stored: None },
            nested: self.state.mounts.children(directory),
        }
    }
}

impl Layout {
    /// Whether `path` lies in a workspace or a bind that takes writes.
    pub fn is_writable_at(&self, path: &Path) -> bool {
        let workspaces = self.workspaces.iter().map(|mount| (&mount.path, mount.access != Access::ReadOnly));
        let binds = self.binds.iter().map(|bind| (&bind.target, bind.writable));
        let around = workspaces.chain(binds).filter(|(target, _)| path.starts_with(target));
        around.max_by_key(|(target, _)| target.as_os_str().len()).is_some_and(|(_, writable)| writable)
    }

    /// Whether neither a mount of the request nor a mask decides what `path` shows.
    fn is_free(&self, path: &Path) -> bool {
        let workspaces = self.workspaces.iter().map(|workspace| &workspace.path);
        let mut taken = workspaces.chain(self.binds.iter().map(|bind| &bind.target)).chain(&self.masks);
        !taken.any(|other| path.starts_with(other)) && check_target("", path, self).is_ok()
    }

    fn add_implied(&mut self, path: PathBuf, source: MountSource, owner_map: Option<OwnerMap>) {
        if self.is_free(&path)
            && self.implied.iter().all(|mount| mount.target != path)
            && let Ok(meta) = lookup::metadata(&path)
        {
            self.fingerprint.push((meta.dev(), meta.ino(), [0; 3]));
            self.implied.push(Mount { host_path: path.clone(), target: path, source, owner_map });
        }
    }
}

/// The real path of `path`, if it is a directory of the host that the workload could write to.
/// This blocks only through `lookup`.
pub fn usable_cache(path: &Path, config: &SandboxConfig) -> Option<PathBuf> {
    let real = lookup::canonicalize(path).ok().filter(|real| path.is_absolute() && !holds_private(real))?;
    let meta = lookup::metadata(&real).ok()?;
    let (uid, gid) = host_ids(config.identity);
    let is_writable =
        uid == 0 || meta.uid() == uid || meta.mode() & if meta.gid() == gid { 0o020 } else { 0o002 } != 0;
    (meta.is_dir() && is_writable).then_some(real)
}

/// Whether a mount at `path` would cover a private directory.
fn holds_private(path: &Path) -> bool {
    PRIVATE.iter().any(|private| Path::new(private).starts_with(path))
}

/// The directory that holds the objects and the index of the repository around `directory`. This blocks.
pub fn git_directory_of(directory: &Path) -> Option<PathBuf> {
    Repository::around(directory).map(|repository| repository.git_directory)
}

/// A git repository. See gitrepository-layout(5).
struct Repository {
    /// The top of the work tree.
    top: PathBuf,
    /// Holds the objects, and the index of this work tree.
    git_directory: PathBuf,
}

impl Repository {
    fn around(directory: &Path) -> Option<Self> {
        let has_git = |top: &&Path| lookup::symlink_metadata(top.join(".git")).is_ok();
        let top = directory.ancestors().find(has_git).filter(|top| !holds_private(top))?;
        // On the host, git stops looking at the edge of a filesystem.
        let device = |path: &Path| lookup::metadata(path).ok().map(|meta| meta.dev());
        if top != directory && device(top) != device(directory) {
            return None;
        }
        let dot_git = top.join(".git");
        let git_directory =
            if is_real_directory(&dot_git) { dot_git } else { follow_git_file(top, &dot_git)? };
        let is_repository = !holds_private(&git_directory)
            && lookup::metadata(git_directory.join("HEAD")).is_ok_and(|meta| meta.is_file());
        is_repository.then(|| Self { top: top.into(), git_directory })
    }
}

/// A session may have committed this file. So it counts only if the other side agrees: a linked
/// worktree's directory points back to it, and a submodule's lies in the repository around it.
fn follow_git_file(top: &Path, dot_git: &Path) -> Option<PathBuf> {
    let own = read_pointer(dot_git, "gitdir: ")?;
    if read_pointer(&own.join("gitdir"), "").is_some_and(|back| back == dot_git) {
        let worktrees = own.parent().filter(|parent| parent.ends_with("worktrees"))?;
        return worktrees.parent().map(Into::into);
    }
    let outer = Repository::around(top.parent()?)?;
    own.starts_with(&outer.git_directory).then_some(own)
}

fn is_real_directory(path: &Path) -> bool {
    lookup::symlink_metadata(path).is_ok_and(|meta| meta.is_dir())
}

/// The real path that the regular file `file` names after `prefix`.
fn read_pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    lookup::symlink_metadata(file).ok().filter(|meta| meta.is_file() && meta.len() > prefix.len() as u64)?;
    lookup::may_block().ok()?;
    // A FIFO that has just taken its place must not block.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(file);
    let mut text = Vec::new();
    opened.ok()?.take(MAX_POINTER_BYTES).read_to_end(&mut text).ok()?;
    let path = std::ffi::OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end());
    lookup::canonicalize(file.parent()?.join(path)).ok()
}
