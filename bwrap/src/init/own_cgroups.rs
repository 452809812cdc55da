//! Shows a sandbox with limits its own cgroups at `/sys/fs/cgroup`, where scripts and runtimes look for them.

use std::io;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::stat;
use rustix::fs::CWD;
use rustix::mount::{UnmountFlags, unmount};

use super::mounting::{clone_tree, open_exact, place_on};

const TOP: &str = "/sys/fs/cgroup";

/// Mounts each of `groups` in place of its hierarchy, read-only as the template is. Returns whether it did,
/// in which case each process needs a cgroup namespace, so that `/proc/self/cgroup` agrees.
pub fn show(groups: &[PathBuf]) -> io::Result<bool> {
    let hierarchy = |group: &Path| {
        let is_mounted = |path: &&Path| stat(CWD, *path).is_ok_and(|meta| meta.is_mount_point);
        group.ancestors().take_while(|path| path.starts_with(TOP)).find(is_mounted).map(Path::to_owned)
    };
    let Some(hierarchies) = groups.iter().map(|group| hierarchy(group)).collect::<Option<Vec<_>>>() else {
        return Ok(false);
    };
    let mut is_shown = false;
    for (group, hierarchy) in groups.iter().zip(hierarchies) {
        let own = clone_tree(open_exact(group)?, false).context(format_args!("bind {group:?}"))?;
        // A user namespace cannot remove the host's mounts. Covering them would not do, since a
        // runtime takes the first that it finds in the mount table.
        if unmount(&hierarchy, UnmountFlags::DETACH).is_err() {
            break;
        }
        place_on(own, open_exact(&hierarchy)?).context(format_args!("mount {hierarchy:?}"))?;
        is_shown = true;
    }
    Ok(is_shown)
}
