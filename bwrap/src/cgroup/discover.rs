//! Finds the directories in which the daemon may make groups.

use std::io;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use procfs::process::Process;
use rustix::fs::{Access, access};

use super::delegate::{self, OWN_LEAF};
use super::{CgroupDir, Controller};
use crate::mount_table::rebase;

/// In the order of `Controller::ALL`.
pub fn parents(root: Option<&Path>) -> [Result<CgroupDir, String>; 4] {
    let v1 =
        Controller::ALL.map(|controller| own_directory(Some(controller.name())).filter(|_| root.is_none()));
    let wanted: Vec<_> =
        Controller::ALL.into_iter().filter(|controller| v1[*controller as usize].is_none()).collect();
    let v2 = root
        .map(Into::into)
        .or_else(own_unified_directory)
        .map(|path| (delegate::enable(&path, &wanted, root.is_some()), path));
    Controller::ALL.map(|controller| match (&v1[controller as usize], &v2) {
        (Some(path), _) => writable(path)
            .map(|()| CgroupDir { path: path.clone(), unified: false })
            .map_err(|error| format!("under cgroup v1, {error}")),
        (None, Some((Ok(offered), path))) => match offered.iter().find(|(other, _)| *other == controller) {
            Some((_, enabled)) => enabled.clone().map(|()| CgroupDir { path: path.clone(), unified: true }),
            None => Err(format!("the cgroup {path:?} has no {} controller", controller.name())),
        },
        (None, Some((Err(error), _))) => Err(error.to_string()),
        (None, None) => Err("no cgroup hierarchy is mounted".into()),
    })
}

/// A daemon that starts in the leaf of an earlier one uses the group above it, as that one did.
fn own_unified_directory() -> Option<PathBuf> {
    let mut path = own_directory(None)?;
    if path.ends_with(OWN_LEAF) {
        path.pop();
    }
    Some(path)
}

/// The v2 directory for the groups that pause a sandbox, if the daemon may move processes there.
pub fn freezer_parent(parents: &[Result<CgroupDir, String>]) -> Option<CgroupDir> {
    if let Some(dir) = parents.iter().flatten().find(|dir| dir.unified) {
        return Some(dir.clone());
    }
    let path = own_directory(None)?;
    writable(&path).and_then(|()| writable(&path.join("cgroup.procs"))).ok()?;
    Some(CgroupDir { path, unified: true })
}

/// The daemon's own group in the v1 hierarchy of `controller`, or else in the v2 one.
pub(super) fn own_directory(controller: Option<&str>) -> Option<PathBuf> {
    let myself = Process::myself().ok()?;
    let group = myself.cgroups().ok()?.into_iter().find(|group| match controller {
        Some(name) => group.controllers.iter().any(|listed| listed == name),
        None => group.hierarchy == 0,
    })?;
    let mounts = myself.mountinfo().ok()?.into_iter().filter(|mount| match controller {
        Some(name) => mount.fs_type == "cgroup" && mount.super_options.contains_key(name),
        None => mount.fs_type == "cgroup2",
    });
    let mut paths =
        mounts.filter_map(|mount| rebase(group.pathname.as_ref(), mount.root.as_ref(), &mount.mount_point));
    paths.find(|path| path.join("cgroup.procs").exists())
}

pub fn writable(path: &Path) -> io::Result<()> {
    access(path, Access::WRITE_OK).context(format_args!("write to the cgroup {path:?}"))
}
