//! Checks the paths of a create request against the host, and lays out their mounts.

mod host;
mod host_state;
mod implied;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use execd_layers::{DirectoryId, Layers, LostWorkspace};
use execd_sys::Failure;
use execd_sys::fs::lookup;
use rustix::io::Errno;

pub use self::host::{Host, HostView};
pub use self::implied::{git_directory_of, usable_cache};
use crate::config::{Access, Mount, MountPlan, MountSource, RUNTIME_DIR, SandboxConfig};
use crate::mount_points;
use crate::mount_table::{MountTable, rebase};
use crate::owner_map::OwnerMap;
use crate::root::Root;

/// A path that a request may not use. The message names the path and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{role} {path:?} {cause}")]
pub struct PathError {
    role: &'static str,
    path: PathBuf,
    cause: String,
}

/// Whether an attach failed because a path leads somewhere in the image that it may not, or cannot.
pub fn is_path_conflict(error: &io::Error) -> bool {
    matches!(Failure::from(error).errno, Some(libc::ELOOP | libc::ENOTDIR | libc::ENAMETOOLONG))
}

const HIDDEN: &str = "hidden path";

fn refuse<T>(role: &'static str, path: &Path, cause: impl ToString) -> Result<T, PathError> {
    Err(PathError { role, path: path.into(), cause: cause.to_string() })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workspace {
    pub path: PathBuf,
    pub access: Access,
    /// Whether the files of its directory's owner show as the workload's.
    pub map_owner: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

/// The operator's settings on which paths a session may use.
pub struct Policy<'a> {
    pub workspaces: Option<&'a [PathBuf]>,
    pub writable: &'a [PathBuf],
    /// Where the daemon keeps named volumes, which may be bound although they lie in its own files.
    pub volumes: Option<&'a Path>,
    /// Paths to mask, apart from the session's own mounts inside them.
    pub hidden: &'a [PathBuf],
}

/// A request's mounts with every symlink resolved, as of one moment. A sandbox built for one
/// layout serves any equal one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub workspaces: Vec<Workspace>,
    pub binds: Vec<Bind>,
    /// For each workspace, the host's mount points that its overlay would not show.
    nested: Vec<Vec<PathBuf>>,
    /// For each workspace, the host's directory that was at its path.
    ids: Vec<Option<DirectoryId>>,
    /// For each workspace, its map if `map_owner` changes anything.
    owner_maps: Vec<Option<OwnerMap>>,
    implied: Vec<Mount>,
    masks: Vec<PathBuf>,
    links: Vec<(PathBuf, PathBuf)>,
    /// Changes when a mounted or masked path is replaced, or an overlay's root or git index is edited.
    fingerprint: Vec<(u64, u64, [i64; 3])>,
    /// Changes with those of the host's mounts that concern it, and with the host's files that name hosts and
    /// users. Any sandbox from before is stale.
    pub epoch: u64,
    /// The same for a layout that no container engine's mounts concern, so it is at most `epoch`.
    pub common_epoch: u64,
}

impl Layout {
    /// `layers` is asked once for each overlay, by its index in `workspaces`.
    pub fn mount_plan(&self, layers: impl Fn(usize) -> Layers) -> MountPlan {
        let workspaces = (0..self.workspaces.len()).map(|index| self.mount(index, || layers(index)));
        let binds = self.binds.iter().map(|bind| Mount {
            host_path: bind.source.clone(),
            target: bind.target.clone(),
            source: MountSource::Bind { writable: bind.writable },
            owner_map: None,
        });
        MountPlan {
            mounts: workspaces.chain(binds).collect(),
            implied: self.implied.clone(),
            masks: self.masks.clone(),
            links: self.links.clone(),
            directories: Vec::new(),
        }
    }

    pub fn mount(&self, index: usize, layers: impl FnOnce() -> Layers) -> Mount {
        let Workspace { path, access, .. } = &self.workspaces[index];
        let source = match access {
            Access::CopyOnWrite | Access::Stored => {
                MountSource::Overlay { layers: layers(), nested: self.nested[index].clone() }
            }
            _ => MountSource::Bind { writable: *access == Access::ReadWrite },
        };
        Mount { host_path: path.clone(), target: path.clone(), source, owner_map: self.owner_maps[index] }
    }

    /// Applies `map_owner` to the workspace at `index`, which lies on stored layers with this root.
    pub fn map_stored_owner(&mut self, index: usize, root: &fs::Metadata, config: &SandboxConfig) {
        self.owner_maps[index] = OwnerMap::between(root, config.identity);
    }

    /// The first workspace whose owner is mapped to another.
    pub fn first_mapped(&self) -> Option<&Path> {
        self.owner_maps.iter().position(Option::is_some).map(|index| &*self.workspaces[index].path)
    }

    /// The paths inside a workspace whose own content the session cannot see, relative to it.
    pub fn covered(&self, index: usize) -> Vec<PathBuf> {
        let targets =
            self.workspaces.iter().map(|other| &other.path).chain(self.binds.iter().map(|bind| &bind.target));
        let Workspace { path, access, .. } = &self.workspaces[index];
        let mut covered = relative_to(path, targets.chain(&self.masks).chain(&self.nested[index]));
        if *access == Access::Stored && path.parent().is_none() {
            covered.extend(mount_points::covered().map(PathBuf::from));
        }
        covered
    }

    /// Why the workspace at `index` is lost, if it is.
    /// This blocks only through `lookup`.
    pub fn lost_workspace(&self, index: usize) -> Option<LostWorkspace> {
        self.ids[index]?.lost_at(&self.workspaces[index].path)
    }

    /// Also masks these paths in the image. `Policy::hidden` has been through the checks, and covers
    /// only what the mounts show of the host.
    pub fn hide_in_image(&mut self, paths: &[PathBuf]) {
        self.masks.extend(paths.iter().map(|path| path.components().collect::<PathBuf>()));
        self.masks.sort();
        self.masks.dedup();
    }

    pub fn replaces_root(&self) -> bool {
        self.workspaces.iter().any(|workspace| workspace.path == Path::new("/"))
    }
}

fn relative_to<'a>(directory: &Path, paths: impl Iterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    let inside = paths.filter_map(|path| path.strip_prefix(directory).ok());
    inside.filter(|path| !path.as_os_str().is_empty()).map(Into::into).collect()
}

impl HostView<'_> {
    /// Checks every path, and only then creates the workspaces that are missing.
    pub fn lay_out(
        &self,
        policy: &Policy,
        config: &SandboxConfig,
        workspaces: &[Workspace],
        binds: &[Bind],
    ) -> Result<Layout, PathError> {
        let state = &self.state;
        let mounts = &state.mounts;
        let private = all_aliases(mounts, self.private);
        let hidden = policy
            .hidden
            .iter()
            .map(|path| resolve(&Root::Host, HIDDEN, path, &[], None))
            .collect::<Result<Vec<_>, _>>()?;
        // A hidden path that is missing is masked too, since it may be made below as a workspace's parent.
        let missing = hidden.iter().filter(|path| lookup::metadata(path).is_err()).cloned().collect();
        let masked = [private.clone(), all_aliases(mounts, &hidden), missing].concat();
        let mut layout = Layout {
            workspaces: Vec::new(),
            binds: Vec::new(),
            nested: Vec::new(),
            ids: Vec::new(),
            owner_maps: Vec::new(),
            implied: Vec::new(),
            masks: masked.clone(),
            links: Vec::new(),
            fingerprint: Vec::new(),
            epoch: 0,
            common_epoch: state.common_epoch,
        };
        let is_image = config.root == Root::Image;
        for Workspace { path: given, access, map_owner } in workspaces {
            if *access == Access::Stored && is_image {
                check_target("workspace", given, &layout)?;
                layout.nested.push(Vec::new());
                layout.workspaces.push(Workspace { path: given.clone(), access: *access, map_owner: false });
                continue;
            }
            let path = resolve(
                &Root::Host,
                "workspace",
                given,
                &private,
                policy.workspaces.map(|list| ("allowed_workspaces", list)),
            )?;
            check_target("workspace", &path, &layout)?;
            if lookup::metadata(&path).is_ok_and(|meta| !meta.is_dir()) {
                return refuse("workspace", given, "is not a directory");
            }
            if path != *given {
                layout.links.push((given.clone(), path.clone()));
            }
            layout.nested.push(if *access == Access::Stored { Vec::new() } else { mounts.children(&path) });
            layout.workspaces.push(Workspace { path, access: *access, map_owner: *map_owner });
        }
        if is_image {
            let from_host = layout.workspaces.iter().filter(|workspace| workspace.access != Access::Stored);
            layout.masks.retain(|path| from_host.clone().any(|workspace| path.starts_with(&workspace.path)));
        }
        for bind in binds {
            let bind = resolve_bind(bind, policy, config, &private, &layout)?;
            if bind.source != bind.target || is_image {
                layout
                    .masks
                    .extend(masked.iter().filter_map(|path| rebase(path, &bind.source, &bind.target)));
            }
            layout.binds.push(bind);
        }
        for path in &hidden {
            if path.parent().is_none() || layout.binds.iter().any(|bind| bind.target == *path) {
                return refuse(HIDDEN, path, "is one of the session's mounts");
            }
            check_target(HIDDEN, path, &layout)?;
        }
        for Workspace { path, access, map_owner } in &layout.workspaces {
            // On the host's root, stored layers need a directory to be mounted on, unless init can make it.
            let is_stored = *access == Access::Stored;
            if is_stored && (is_image || path.starts_with("/tmp") && !config.share_tmp) {
                layout.ids.push(None);
                layout.owner_maps.push(None);
                continue;
            }
            let open = || {
                let directory = File::from(execd_layers::open_or_create(path)?);
                io::Result::Ok((directory.metadata()?, DirectoryId::of(&directory)?))
            };
            let (meta, id) = open().or_else(|error| match Errno::from_io_error(&error) {
                Some(Errno::LOOP) => refuse("workspace", path, "has just been replaced through a symlink"),
                Some(Errno::NOSYS) => {
                    refuse("workspace", path, "cannot be opened with openat2 (Linux 5.12 is needed)")
                }
                _ => refuse("workspace", path, format!("cannot be created: {error}")),
            })?;
            layout.ids.push((!is_stored).then_some(id));
            layout
                .owner_maps
                .push(OwnerMap::between(&meta, config.identity).filter(|_| *map_owner && !is_stored));

            // An overlay copies its root's attributes when it is mounted.
            let edits = [meta.ctime(), meta.ctime_nsec(), meta.mode().into()];
            layout.fingerprint.push((
                meta.dev(),
                meta.ino(),
                if *access == Access::CopyOnWrite { edits } else { [0; 3] },
            ));
            if *access == Access::CopyOnWrite {
                // A layer records the git index when it is made, as the baseline for a commit. So a pooled
                // one is stale once the index changes.
                let index = lookup::symlink_metadata(path.join(".git/index"));
                let stamp = index.map(|meta| (meta.dev(), meta.ino(), [meta.ctime(), meta.ctime_nsec(), 0]));
                layout.fingerprint.push(stamp.unwrap_or_default());
            }
        }
        let others = layout.binds.iter().flat_map(|bind| [&bind.source, &bind.target]).chain(&masked);
        layout
            .fingerprint
            .extend(others.flat_map(lookup::metadata).map(|meta| (meta.dev(), meta.ino(), [0; 3])));
        let from_host = layout.workspaces.iter().filter(|workspace| workspace.access != Access::Stored);
        let sources = layout.binds.iter().map(|bind| &bind.source);
        let home = config.home.iter().filter(|_| !is_image);
        let paths = from_host.map(|workspace| &workspace.path).chain(sources).chain(home).chain(self.private);
        layout.epoch = state.epoch_for(paths);
        Ok(layout)
    }
}

/// The real path of each of `paths` that exists, and every other at which it is mounted.
fn all_aliases(mounts: &MountTable, paths: &[PathBuf]) -> Vec<PathBuf> {
    let identity = |path: &Path| lookup::metadata(path).map(|meta| (meta.dev(), meta.ino())).ok();
    let mut names = Vec::new();
    for real in paths.iter().filter_map(|path| lookup::canonicalize(path).ok()) {
        let aliases = mounts.aliases(&real).into_iter();
        names.extend(aliases.filter(|alias| *alias != real && identity(alias) == identity(&real)));
        names.push(real);
    }
    names
}

/// Finds the real path of `path` in `root`, and checks that a request may use it.
fn resolve(
    root: &Root,
    role: &'static str,
    path: &Path,
    private: &[PathBuf],
    allowlist: Option<(&str, &[PathBuf])>,
) -> Result<PathBuf, PathError> {
    if path.is_relative() || path.components().any(|part| part == Component::ParentDir) {
        return refuse(role, path, "must be an absolute path without `..`");
    }
    let real =
        root.real_path(path).or_else(|error| refuse(role, path, format!("cannot be resolved: {error}")))?;
    if private.iter().any(|own| real.starts_with(own)) {
        return refuse(role, path, "lies in the daemon's own files");
    }
    if let Some((setting, allowed)) = allowlist
        && !allowed.iter().flat_map(|prefix| root.real_path(prefix)).any(|prefix| real.starts_with(prefix))
    {
        let by_link = if real == path { String::new() } else { format!("leads to {real:?}, which ") };
        return refuse(role, path, format!("{by_link}is outside {setting} {allowed:?}"));
    }
    Ok(real)
}

fn check_target(role: &'static str, target: &Path, layout: &Layout) -> Result<(), PathError> {
    let reserved = ["/proc", "/sys", "/dev", RUNTIME_DIR].iter().any(|path| target.starts_with(path));
    if reserved && !target.starts_with("/dev/shm") || target == Path::new("/run") {
        return refuse(role, target, "would cover a directory that the sandbox needs");
    }
    if layout.workspaces.iter().any(|workspace| workspace.path == target) {
        return refuse(role, target, "is one of the session's workspaces already");
    }
    Ok(())
}

fn resolve_bind(
    bind: &Bind,
    policy: &Policy,
    config: &SandboxConfig,
    private: &[PathBuf],
    layout: &Layout,
) -> Result<Bind, PathError> {
    const SOURCE: &str = "bind source";
    const TARGET: &str = "bind destination";
    let is_volume =
        bind.source.parent().zip(policy.volumes).is_some_and(|(parent, all)| parent.starts_with(all));
    let source = match is_volume {
        true => resolve(&Root::Host, SOURCE, &bind.source, &[], None)?,
        false => {
            resolve(&Root::Host, SOURCE, &bind.source, private, Some(("allowed_writable", policy.writable)))?
        }
    };
    if is_volume && source != bind.source {
        // A sandbox that shares the volume may have made the link.
        return refuse(SOURCE, &bind.source, "leads through a symlink in its volume");
    }
    let meta = lookup::metadata(&source)
        .or_else(|error| refuse(SOURCE, &bind.source, format!("cannot be used: {error}")))?;
    let is_image = config.root == Root::Image;
    let target = resolve(&config.root, TARGET, &bind.target, if is_image { &[] } else { private }, None)?;
    check_target(TARGET, &target, layout)?;
    if target != source && (target.starts_with("/run") && !is_image || target.starts_with("/dev")) {
        return refuse(TARGET, &target, "must lie outside /run, /dev and /proc");
    }
    let covers_workspace = layout.workspaces.iter().any(|workspace| workspace.path.starts_with(&target));
    if covers_workspace
        || layout
            .binds
            .iter()
            .any(|other| other.target.starts_with(&target) || target.starts_with(&other.target))
    {
        return refuse(TARGET, &target, "overlaps another mount");
    }
    let in_workspace = layout
        .workspaces
        .iter()
        .any(|workspace| target.starts_with(&workspace.path) && workspace.path != Path::new("/"));
    match config.root.metadata(&target) {
        // Init makes the mount point.
        _ if is_image => {}
        _ if target.starts_with("/tmp") && !config.share_tmp && !in_workspace => {}
        Ok(existing) if existing.is_dir() == meta.is_dir() => {}
        Ok(_) => return refuse(TARGET, &target, "and its source must both be directories or both be files"),
        Err(error) => {
            return refuse(TARGET, &target, format!("must exist, or lie in a private /tmp: {error}"));
        }
    }
    Ok(Bind { source, target, writable: bind.writable })
}
