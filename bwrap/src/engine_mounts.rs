//! The mounts that container engines make and remove for each container.
//!
//! Sandboxes do not show them, so a busy engine on the host makes no sandbox stale, and none has to copy
//! them. A request that names a path in one still gets what is there.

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

fn directories() -> impl Iterator<Item = &'static Path> {
    DIRECTORIES.into_iter().map(Path::new)
}

/// Whether a mount is a container's root, namespace or `/dev/shm`. Any other kind may be a volume, or
/// an operator's cover over files that no session should read.
pub fn is_one(point: &Path, kind: &[u8], source: &[u8]) -> bool {
    matches!((kind, source), (b"overlay" | b"fuse.fuse-overlayfs" | b"nsfs", _) | (b"tmpfs", b"shm"))
        && directories().any(|directory| point.starts_with(directory) && point != directory)
}

/// Whether an engine's mount could change what is at `path` or below it.
pub fn overlaps(path: &Path) -> bool {
    directories().any(|directory| path.starts_with(directory) || directory.starts_with(path))
}
