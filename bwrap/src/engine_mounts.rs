//! The directories in which container engines make and remove mounts for each container.
//!
//! Sandboxes do not show those mounts, so a busy engine on the host makes no sandbox stale, and none
//! has to copy them. A request that names a path in one of these directories still gets what is there.

use std::path::Path;

const DIRECTORIES: [&str; 11] = [
    "/run/containerd",
    "/run/containers",
    "/run/crio",
    "/run/docker",
    "/run/k3s",
    "/run/netns",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/docker",
    "/var/lib/kubelet",
    "/var/lib/rancher",
];

pub fn directories() -> impl Iterator<Item = &'static Path> {
    DIRECTORIES.into_iter().map(Path::new)
}

/// Whether a mount at `point` is taken for an engine's.
pub fn contains(point: &Path) -> bool {
    directories().any(|directory| point.starts_with(directory) && point != directory)
}

/// Whether an engine's mount could change what is at `path` or below it.
pub fn overlaps(path: &Path) -> bool {
    directories().any(|directory| path.starts_with(directory) || directory.starts_with(path))
}
