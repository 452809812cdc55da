//! Makes an image the root of the sandbox.
//!
//! Init leaves the host's files for an empty root as soon as it starts, so a warm sandbox can take any
//! image. Each later root is an overlay on the image. The sandbox's other mounts move into it.

use std::cmp::Reverse;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::stat;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{chdir, fchdir, pivot_root};

use super::image_paths::{conflict, place, resolve, resolve_parent};
use super::{Attached, Mounts, REMOUNT, Trees, depth, is_root, mask, nested_trees};
use crate::config::{Mount, MountPlan, NewDirectory};
use crate::init::etc::Account;
use crate::init::mounting::{self, clone_tree, make_directories, open_exact, place_on};
use crate::mount_table::rebase;

pub struct InImage {
    /// The index of the overlay on `/`, once it is attached.
    root: Option<usize>,
    carried: Carried,
    /// The uid and gid that the workload's files have in init's view.
    owner: (u32, u32),
    /// For an image that does not know the workload's uid.
    account: Account,
}

/// The mounts that lie directly on the image, each with the path at which it was made.
#[derive(Default)]
struct Carried(Vec<(PathBuf, Handle)>);

enum Handle {
    /// A fixture or a mask.
    Own(OwnedFd),
    /// A workspace or a bind, by its index. Its fd changes when it is swapped.
    Attached(usize),
}

impl Carried {
    /// A mount inside another moves with that one.
    fn add(&mut self, path: PathBuf, handle: Handle) {
        if !self.0.iter().any(|(outer, _)| path.starts_with(outer)) {
            self.0.push((path, handle));
        }
    }
}

/// Makes `root` the root of every process. `fill` runs while the old root's mounts can still be moved.
fn switch_root(root: &OwnedFd, fill: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    place_on(root, open_exact(Path::new("/proc"))?)?;
    fchdir(root.as_fd())?;
    // This stacks the old root on the new one, where no path that begins with `/` reaches it.
    pivot_root(".", ".")?;
    fill()?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(chdir("/")?)
}

/// Moves a mount to `path` in the new root, and returns the real path.
fn carry(tree: &OwnedFd, path: &Path) -> io::Result<PathBuf> {
    let moved = resolve_parent(path).and_then(|real| place(tree, &real).map(|()| real));
    moved.context(format_args!("mount {path:?}"))
}

/// Where each mount's target has led, since a symlink in the image may lie on the way.
#[derive(Default)]
struct Targets(Vec<(PathBuf, PathBuf)>);

impl Targets {
    /// Where a path inside a mount is. A later mount may have covered the symlink that led there.
    fn inside_mount(&self, path: &Path) -> Option<PathBuf> {
        self.0.iter().rev().find_map(|(target, real)| rebase(path, target, real))
    }

    fn add(&mut self, target: &Path) -> io::Result<PathBuf> {
        let real = resolve(self.inside_mount(target).as_deref().unwrap_or(target))?;
        if let Some((other, _)) = self.0.iter().find(|(_, placed)| placed.starts_with(&real)) {
            return Err(conflict(format!("in the image it leads to {real:?}, which covers {other:?}")));
        }
        self.0.push((target.into(), real.clone()));
        Ok(real)
    }
}

impl Mounts<'_> {
    /// Moves to an empty root that has only `/dev`, `/proc`, `/sys` and the mounts that are `kept`.
    pub fn leave_host(&mut self, mut kept: Trees, owner: (u32, u32), account: Account) -> io::Result<()> {
        for path in ["/dev", "/proc", "/sys"].map(Path::new) {
            match open_exact(path) {
                Err(Errno::NOENT) => {}
                // These are copied, since the kernel lets no user namespace move the mounts that it inherited.
                opened => kept.push((path.into(), clone_tree(opened?, true)?)),
            }
        }
        let empty = mounting::tmpfs("755", 1 << 20)?;
        switch_root(&empty, || kept.iter().try_for_each(|(path, tree)| place(tree, path)))?;
        self.in_image = Some(InImage { root: None, carried: Carried::default(), owner, account });
        Ok(())
    }

    pub(super) fn is_image(&self, index: usize) -> bool {
        self.in_image.as_ref().is_some_and(|image| image.root == Some(index))
    }

    pub(super) fn attach_to_image(&mut self, plan: MountPlan) -> io::Result<()> {
        let MountPlan { mounts, mut masks, links, directories, .. } = plan;
        let build = |(index, mount)| Ok((index, mount, self.build(mount)?, nested_trees(mount)));
        let mut built =
            self.on_host(|| mounts.iter().enumerate().map(build).collect::<io::Result<Vec<_>>>())?;
        built.sort_by_key(|(_, mount, ..)| depth(&mount.target));
        let Some(((root_index, _, root, _), others)) =
            built.split_first().filter(|(first, _)| is_root(&first.1.target))
        else {
            return Err(io::Error::other("the mounts lack the image"));
        };
        let root_index = *root_index;
        let mut carried = enter_image(&root.mount)?;
        let image = self.in_image.as_mut().expect("only a sandbox that has left the host gets here");
        for file in image.account.supply()? {
            carried.add(std::fs::read_link(fd_path(&file))?, Handle::Own(file));
        }

        // A mask is placed after the mounts that hold it, and before those that lie in it.
        masks.sort_by_key(|path| Reverse(depth(path)));
        let mut targets = Targets::default();
        let mut covers = Vec::new();
        for next in others.iter().map(Some).chain([None]) {
            let limit = next.map_or(usize::MAX, |(_, mount, ..)| depth(&mount.target));
            while let Some(path) = masks.pop_if(|path| depth(path) < limit) {
                covers.extend(hide(&path, &targets, &mut carried).context(format_args!("hide {path:?}"))?);
            }
            if let Some((index, mount, tree, nested)) = next {
                let real = install(mount, &tree.mount, nested, &mut targets)
                    .context(format_args!("mount {:?}", mount.target))?;
                carried.add(real, Handle::Attached(*index));
            }
        }
        built.sort_by_key(|(index, ..)| *index);
        self.attached = built.into_iter().map(|(_, _, attached, _)| attached).collect();
        image.root = Some(root_index);
        image.carried = carried;

        for (link, target) in links {
            restore_link(&link, &target).context(format_args!("recreate the symlink {link:?}"))?;
        }
        for directory in directories {
            make_directory(&directory, image.owner).context(format_args!("make {:?}", directory.path))?;
        }
        covers.iter().try_for_each(|cover| mounting::set_read_only(cover, false))
    }

    /// As `replace`, for the image itself. The workload may have renamed a mount's parent. With
    /// `is_rollback` the mount goes back to where it was made, and otherwise it stays where it is.
    pub(super) fn replace_image(
        &mut self,
        index: usize,
        is_rollback: bool,
        successor: impl FnOnce(&Self, Attached) -> Attached,
    ) {
        let previous = self.attached.remove(index);
        let new = successor(self, previous);
        self.attached.insert(index, new);
        let locate = |(made_at, handle): &(PathBuf, Handle)| {
            let tree = match handle {
                Handle::Own(tree) => tree,
                Handle::Attached(other) => &self.attached[*other].mount,
            };
            let path = if is_rollback { made_at.clone() } else { std::fs::read_link(fd_path(tree))? };
            io::Result::Ok((path, tree.try_clone()?))
        };
        let carried = self.in_image.iter().flat_map(|image| &image.carried.0);
        let trees = carried.map(locate).collect::<io::Result<Trees>>().expect(REMOUNT);
        let fill = || trees.iter().try_for_each(|(path, tree)| carry(tree, path).map(drop));
        switch_root(&self.attached[index].mount, fill).expect(REMOUNT);
    }
}

/// Adds the outermost mounts in a directory of the empty root. That has few names, and the mount table many lines.
fn find_mounts(directory: &Path, found: &mut Trees) -> io::Result<()> {
    let mut paths =
        std::fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let opened = open_exact(&path)?;
        if stat(&opened, "")?.is_mount_point {
            found.push((path, opened));
        } else {
            find_mounts(&path, found)?;
        }
    }
    Ok(())
}

/// Moves from the empty root to the image, with the fixtures.
fn enter_image(image: &OwnedFd) -> io::Result<Carried> {
    let mut fixtures = Vec::new();
    find_mounts(Path::new("/"), &mut fixtures)?;
    let mut carried = Carried::default();
    switch_root(image, || {
        for (path, tree) in fixtures {
            carried.add(carry(&tree, &path)?, Handle::Own(tree));
        }
        Ok(())
    })?;
    Ok(carried)
}

/// Mounts a workspace or a bind, and returns its real path.
fn install(mount: &Mount, tree: &OwnedFd, nested: &Trees, targets: &mut Targets) -> io::Result<PathBuf> {
    let real = targets.add(&mount.target)?;
    place(tree, &real)?;
    for (path, inner) in nested {
        mounting::place(inner, &rebase(path, &mount.target, &real).ok_or(Errno::NOENT)?)?;
    }
    Ok(real)
}

/// Returns the mount that now covers `path`.
fn hide(path: &Path, targets: &Targets, carried: &mut Carried) -> io::Result<Option<OwnedFd>> {
    let real = targets.inside_mount(path).map_or_else(|| resolve(path), Ok)?;
    let Some(cover) = mask(&real)? else { return Ok(None) };
    carried.add(real, Handle::Own(cover.try_clone()?));
    Ok(Some(cover))
}

fn make_directory(NewDirectory { path, is_owned }: &NewDirectory, (uid, gid): (u32, u32)) -> io::Result<()> {
    let real = resolve(path)?;
    if real.symlink_metadata().is_ok() {
        return Ok(());
    }
    make_directories(&real)?;
    if *is_owned { std::os::unix::fs::lchown(real, Some(uid), Some(gid)) } else { Ok(()) }
}

fn restore_link(link: &Path, target: &Path) -> io::Result<()> {
    let link = resolve_parent(link)?;
    if link.symlink_metadata().is_ok() {
        return Ok(());
    }
    make_directories(link.parent().unwrap_or(&link))?;
    std::os::unix::fs::symlink(target, link)
}
