//! Puts workspaces, binds and masks into the sandbox, and swaps them later.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns};
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::{FsPickFlags, UnmountFlags, fsconfig_reconfigure, fspick, unmount};
use rustix::process::{chdir, fchdir, pivot_root};

use super::enter::Entry;
use super::mounting::{self, clone_tree, open_exact, place, place_on};
use crate::mount_table::MountTable;
use crate::{Attachment, Context, Mount, Source, Upper, descriptor_path};

/// Detached mounts and where they go.
type Trees = Vec<(PathBuf, OwnedFd)>;

pub struct Mounts {
    host: Entry,
    own_namespace: File,
    /// In the order of the attachment, each with whether it is an overlay.
    attached: Vec<(OwnedFd, bool)>,
}

impl Mounts {
    pub fn new(host: Entry) -> io::Result<Self> {
        Ok(Self { host, own_namespace: File::open("/proc/self/ns/mnt")?, attached: Vec::new() })
    }

    fn on_host<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.host.host_namespace, CloneFlags::CLONE_NEWNS).step("enter the host's mount namespace")?;
        let result = work();
        // Going on from here would start workloads on the host's filesystem.
        setns(&self.own_namespace, CloneFlags::CLONE_NEWNS)
            .expect("init can return to the namespace that it left");
        result
    }

    pub fn overlay_home(&self, home: &Path, max_bytes: u64) -> io::Result<()> {
        let source = Source::Overlay {
            upper: Upper::Memory { max_bytes },
            nested: MountTable::read()?.children(home),
        };
        let mount = Mount { host_path: home.into(), target: home.into(), source };
        let (tree, nested) = self.on_host(|| Ok((self.build(&mount)?, nested_trees(&mount))))?;
        install(&tree, home, nested)
    }

    /// Returns handles on the root directory and on each mount.
    pub fn attach(&mut self, attachment: Attachment) -> io::Result<Vec<OwnedFd>> {
        let Attachment { mounts, mut masks, links } = attachment;
        let build = |(index, mount)| Ok((index, mount, self.build(mount)?, nested_trees(mount)));
        let mut built =
            self.on_host(|| mounts.iter().enumerate().map(build).collect::<io::Result<Vec<_>>>())?;
        built.sort_by_key(|(_, mount, ..)| depth(&mount.target));
        masks.sort_by_key(|path| Reverse(depth(path)));
        let (mut placed, mut covers) = (Vec::new(), Vec::new());
        let mut mask_above = |limit: usize| {
            while let Some(path) = masks.pop_if(|path| depth(path) < limit) {
                covers.extend(mask(&path).step(format_args!("hide {path:?}"))?);
            }
            io::Result::Ok(())
        };
        for (index, mount, tree, nested) in built {
            mask_above(depth(&mount.target))?;
            // A new root takes along /proc, /dev and all else that the sandbox has.
            let inside = if is_root(&mount.target) { carry_children(&mount.target)? } else { nested };
            install(&tree, &mount.target, inside).step(format_args!("mount {:?}", mount.target))?;
            placed.push((index, (tree, matches!(mount.source, Source::Overlay { .. }))));
        }
        mask_above(usize::MAX)?;
        placed.sort_by_key(|(index, _)| *index);
        self.attached = placed.into_iter().map(|(_, attached)| attached).collect();

        for (link, target) in links {
            restore_link(&link, &target).step(format_args!("recreate the symlink {link:?}"))?;
        }
        // Only now, since mount points and links may have been made in them.
        covers.iter().try_for_each(|cover| mounting::set_read_only(cover, false))?;
        self.handles()
    }

    /// Replaces one mount, keeping those inside it. Returns handles as `attach` does.
    pub fn swap(&mut self, index: usize, mount: &Mount) -> io::Result<Vec<OwnedFd>> {
        let tree = self.on_host(|| self.build(mount))?;
        // The workload may have renamed a parent, so ask where each mount is now.
        let locate = |(mount, _): &(OwnedFd, bool)| std::fs::read_link(descriptor_path(mount));
        let places = self.attached.iter().map(locate).collect::<io::Result<Vec<_>>>()?;
        let target = &places[index];
        let inside = carry_children(target)?;
        if !is_root(target) {
            mounting::detach(&self.attached[index].0).step(format_args!("unmount {target:?}"))?;
        }
        // Masks are among these, so the session must not go on without them.
        install(&tree, target, inside).expect("a mount fits where its twin just was");
        for ((mount, _), place) in
            self.attached.iter_mut().zip(&places).filter(|(_, place)| place.starts_with(target))
        {
            *mount = open_exact(place)?;
        }
        self.handles()
    }

    fn handles(&self) -> io::Result<Vec<OwnedFd>> {
        let mounts = self.attached.iter().map(|(mount, _)| mount.try_clone());
        std::iter::once(open_exact(Path::new("/")).map_err(Into::into)).chain(mounts).collect()
    }

    /// Reconfiguring a filesystem, even with no new option, drops its unused cached names.
    pub fn refresh(&self) -> io::Result<()> {
        for (mount, _) in self.attached.iter().filter(|(_, is_overlay)| *is_overlay) {
            let flags = FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC;
            fspick(mount, "", flags).and_then(fsconfig_reconfigure).step("refresh an overlay")?;
        }
        Ok(())
    }

    /// The kernel's id of each of these mounts.
    pub fn ids(&self, indices: &[usize]) -> io::Result<Vec<u64>> {
        let id = |index: &usize| {
            Ok(statx(&self.attached[*index].0, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
        };
        indices.iter().map(id).collect()
    }

    fn build(&self, mount: &Mount) -> io::Result<OwnedFd> {
        let (path, in_user_namespace) = (&mount.host_path, self.host.in_user_namespace);
        let (upper, nested) = match &mount.source {
            Source::Bind { writable } => {
                return mounting::bind(path, *writable, !is_root(path)).step(format_args!("bind {path:?}"));
            }
            Source::Overlay { upper, nested } => (upper, nested),
        };
        let lower = open_exact(path).step(format_args!("open {path:?}"))?;
        let overlay = match upper {
            Upper::Memory { max_bytes } => mounting::overlay_in_memory(&lower, *max_bytes, in_user_namespace),
            Upper::Disk(layer) => mounting::overlay(&lower, &open_exact(layer)?, in_user_namespace),
        };
        match nested.first().filter(|_| in_user_namespace) {
            Some(inner) => {
                overlay.step(format_args!("overlay {path:?} without root, as {inner:?} is mounted inside it"))
            }
            None => overlay.step(format_args!("mount an overlay on {path:?}")),
        }
    }
}

fn depth(path: &Path) -> usize {
    path.components().count()
}

fn is_root(path: &Path) -> bool {
    path == Path::new("/")
}

/// Read-only copies of the host's mounts inside an overlay. One that cannot be opened, such as
/// another user's FUSE mount, could not be read either.
fn nested_trees(mount: &Mount) -> Trees {
    let Source::Overlay { nested, .. } = &mount.source else { return Vec::new() };
    let copy = |path: &PathBuf| Some((path.clone(), mounting::bind(path, false, true).ok()?));
    nested.iter().filter(|_| !is_root(&mount.target)).filter_map(copy).collect()
}

/// Copies of the sandbox's mounts inside `directory`.
fn carry_children(directory: &Path) -> io::Result<Trees> {
    let mut trees = Vec::new();
    for path in MountTable::read()?.children(directory) {
        match open_exact(&path) {
            // Listed, but covered by a later mount.
            Err(Errno::NOENT) => {}
            opened => trees.push((path, clone_tree(opened?, true)?)),
        }
    }
    Ok(trees)
}

fn install(tree: &OwnedFd, target: &Path, inside: Trees) -> io::Result<()> {
    if is_root(target) {
        place_on(tree, open_exact(Path::new("/proc"))?)?;
        fchdir(tree.as_fd())?;
        // This stacks the old root on the new one, from where it can be detached.
        pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        chdir("/")?;
    } else {
        place(tree, target)?;
    }
    inside.iter().try_for_each(|(path, tree)| place(tree, path))
}

fn restore_link(link: &Path, target: &Path) -> io::Result<()> {
    if link.exists() {
        return Ok(());
    }
    mounting::make_directories(link.parent().unwrap_or(link))?;
    std::os::unix::fs::symlink(target, link)
}

/// Returns the mount that now covers `path`.
fn mask(path: &Path) -> io::Result<Option<OwnedFd>> {
    let point = match open_exact(path) {
        // A private directory or another mask hides it already.
        Err(Errno::NOENT) => return Ok(None),
        opened => opened?,
    };
    let cover = if mounting::is_directory(&point)? {
        mounting::tmpfs("755", 1)?
    } else {
        clone_tree(open_exact(Path::new("/dev/null"))?, false)?
    };
    place_on(&cover, point).map(|()| Some(cover))
}
