//! Finds the directories in which the daemon may make groups.

use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_sys::IoContext;
use procfs::process::Process;
use rustix::fs::{Access, access};

use super::{CgroupDir, Controller};
use crate::mount_table::rebase;

/// The child group into which the daemon moves, since a v2 group with controllers may hold no process.
const OWN_LEAF: &str = "execd-daemon";

/// In the order of `Controller::ALL`.
pub fn parents(root: Option<&Path>) -> [Result<CgroupDir, String>; 4] {
    let v1 =
        Controller::ALL.map(|controller| own_directory(Some(controller.name())).filter(|_| root.is_none()));
    let wanted: Vec<_> =
        Controller::ALL.into_iter().filter(|controller| v1[*controller as usize].is_none()).collect();
    let v2 = root
        .map(Into::into)
        .or_else(|| own_directory(None))
        .map(|path| (delegate(&path, &wanted, root.is_none()), path));
    Controller::ALL.map(|controller| match (&v1[controller as usize], &v2) {
        (Some(path), _) => writable(path)
            .map(|()| CgroupDir { path: path.clone(), unified: false })
            .map_err(|error| error.to_string()),
        (None, Some((Ok(enabled), path))) if enabled.contains(&controller) => {
            Ok(CgroupDir { path: path.clone(), unified: true })
        }
        (None, Some((Ok(_), path))) => {
            Err(format!("the cgroup {path:?} has no {} controller", controller.name()))
        }
        (None, Some((Err(error), _))) => Err(error.to_string()),
        (None, None) => Err("no cgroup hierarchy is mounted".into()),
    })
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
fn own_directory(controller: Option<&str>) -> Option<PathBuf> {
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

fn writable(path: &Path) -> io::Result<()> {
    access(path, Access::WRITE_OK).context(format_args!("write to the cgroup {path:?}"))
}

/// Lets the children of a v2 group use those of `wanted` that it has, and returns them.
fn delegate(path: &Path, wanted: &[Controller], is_own: bool) -> io::Result<Vec<Controller>> {
    let list = |name| fs::read_to_string(path.join(name)).context(format_args!("read the cgroup {path:?}"));
    let has =
        |list: &str, controller: &Controller| list.split_whitespace().any(|name| name == controller.name());
    let offered = list("cgroup.controllers")?;
    let enabled = list("cgroup.subtree_control")?;
    let usable: Vec<_> = wanted.iter().copied().filter(|controller| has(&offered, controller)).collect();
    let missing: Vec<_> = usable
        .iter()
        .filter(|controller| !has(&enabled, controller))
        .map(|controller| format!("+{}", controller.name()))
        .collect();
    if !usable.is_empty() {
        writable(path)?;
    }
    if missing.is_empty() {
        return Ok(usable);
    }
    // Only the true root, which has no type, may have both processes and children with controllers.
    if is_own && path.join("cgroup.type").exists() {
        if list("cgroup.procs")?.trim() != std::process::id().to_string() {
            let advice = "start the daemon in a cgroup of its own, or set cgroup_root to a delegated one";
            return Err(io::Error::other(format!("other processes share the cgroup {path:?}; {advice}")));
        }
        let leaf = path.join(OWN_LEAF);
        fs::create_dir_all(&leaf)
            .and_then(|()| fs::write(leaf.join("cgroup.procs"), "0"))
            .context(format_args!("move into {leaf:?}"))?;
    }
    fs::write(path.join("cgroup.subtree_control"), missing.join(" "))
        .context(format_args!("enable controllers in {path:?}"))?;
    Ok(usable)
}
