//! Puts workspaces, binds and masks into the sandbox, and swaps them later.

mod image;
mod image_paths;

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use execd_layers::{Layers, Upper};
use execd_sys::fd::fd_path;
use execd_sys::fs::stat;
use execd_sys::{IoContext, user_namespace};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{chdir, fchdir, pivot_root};

use super::context::InitContext;
use super::discarded::{DiscardedLayer, DiscardedLayers};
use super::etc::{self, Account};
use super::idmap::IdMap;
use super::mounting::{self, clone_tree, open_exact, place, place_on};
use super::scratch;
use crate::config::{Mount, MountPlan, MountSource};
use crate::mount_table::MountTable;
use crate::protocol::{Reply, Setup};

const REMOUNT: &str = "cannot remount the overlay";

/// Detached mounts and where they go.
type Trees = Vec<(PathBuf, OwnedFd)>;

pub struct Mounts<'a> {
    host: &'a InitContext,
    own_namespace: File,
    /// In the order of the `MountPlan`.
    attached: Vec<Attached>,
    implied: Vec<Attached>,
    /// `/` as it was last described to the daemon.
    described_root: Option<OwnedFd>,
    /// The home's overlay and its path. It is kept because closing its tmpfs would wait for an RCU grace period.
    home: Option<(PathBuf, Attached)>,
    /// The workload's user, and the mounts that give it an account.
    account: Option<(Account, Vec<OwnedFd>)>,
    id_maps: Vec<IdMap>,
    memory_limit: Option<u64>,
    discarded_layers: Option<DiscardedLayers>,
    /// Present if the root is an image.
    in_image: Option<image::InImage>,
}

struct Attached {
    mount: OwnedFd,
    is_overlay: bool,
    /// The tmpfs that holds its layer, or the directory that takes the place of one.
    memory: Option<OwnedFd>,
    _discarded: Option<DiscardedLayer>,
    /// Set once it is known that nothing is mounted inside it.
    is_leaf: bool,
}

impl<'a> Mounts<'a> {
    pub fn new(host: &'a InitContext, setup: &Setup) -> io::Result<Self> {
        Ok(Self {
            host,
            own_namespace: File::open("/proc/self/ns/mnt")?,
            attached: Vec::new(),
            implied: Vec::new(),
            described_root: None,
            home: None,
            account: None,
            id_maps: Vec::new(),
            memory_limit: setup.config.limits.memory_bytes,
            discarded_layers: setup.discarded_layers.clone().map(DiscardedLayers::new),
            in_image: None,
        })
    }

    pub fn on_host<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.host.host_namespace, CloneFlags::CLONE_NEWNS)
            .context("enter the host's mount namespace")?;
        let result = work();
        // Going on from here would start workloads on the host's filesystem.
        setns(&self.own_namespace, CloneFlags::CLONE_NEWNS)
            .expect("init can return to the namespace that it left");
        result
    }

    pub fn overlay_home(&mut self, home: &Path, nested: Vec<PathBuf>, memory: OwnedFd) -> io::Result<()> {
        let source = MountSource::Overlay {
            layers: Layers { upper: Upper::Memory { max_bytes: 0 }, lower_layers: Vec::new(), stored: None },
            nested,
        };
        let mount = Mount { host_path: home.into(), target: home.into(), source, owner_map: None };
        let (tree, nested) =
            self.on_host(|| Ok((self.build_on(&mount, |_| Ok(memory))?, nested_trees(&mount))))?;
        install(&tree.mount, home, nested)?;
        self.home = Some((home.into(), tree));
        Ok(())
    }

    /// Gives the workload's user an account in the present root, if it has none there.
    pub fn supply_account(&mut self, account: Account) -> io::Result<()> {
        let mounts = account.supply()?;
        self.account = Some((account, mounts));
        Ok(())
    }

    /// Removes what stands in for files that a new root has itself. Returns the account, to be supplied again.
    fn clear_for_root(&mut self, root: &Mount) -> io::Result<Option<Account>> {
        if matches!(root.source, MountSource::Overlay { .. }) {
            let is_on_root =
                |path: &Path| Ok::<_, io::Error>(stat(CWD, path)?.mount_id == stat(CWD, "/")?.mount_id);
            // The overlay would not show a home on another filesystem, or in a private directory.
            if let Some((path, home)) = &self.home
                && is_on_root(path.parent().unwrap_or(path))?
                && self.on_host(|| is_on_root(path))?
            {
                mounting::detach(&home.mount)?;
            }
            // All else in `/etc` will be writable.
            etc::cover(etc::name_files(), true)?;
        }
        let Some((account, mounts)) = self.account.take() else { return Ok(None) };
        mounts.iter().try_for_each(mounting::detach)?;
        Ok(Some(account))
    }

    pub fn attach(&mut self, plan: MountPlan) -> io::Result<()> {
        for owners in plan.mounts.iter().filter_map(|mount| mount.owner_map) {
            if self.id_maps.iter().all(|known| known.owners != owners) {
                self.id_maps.push(IdMap::new(owners)?);
            }
        }
        if self.in_image.is_some() {
            return self.attach_to_image(plan);
        }
        let MountPlan { mounts, implied, mut masks, links, .. } = plan;
        let root = mounts.iter().find(|mount| is_root(&mount.target));
        let account = root.map(|root| self.clear_for_root(root)).transpose()?.flatten();
        let build = |(index, mount)| Ok((index, mount, self.build(mount)?, nested_trees(mount)));
        let mut built = self.on_host(|| {
            let mut built = mounts.iter().enumerate().map(build).collect::<io::Result<Vec<_>>>()?;
            built.extend((mounts.len()..).zip(&implied).flat_map(build));
            Ok(built)
        })?;
        built.sort_by_key(|(_, mount, ..)| depth(&mount.target));
        let points: Vec<_> = built.iter().map(|(_, mount, ..)| &mount.target).chain(&masks).collect();
        let holds_point = |target: &Path| points.iter().filter(|point| point.starts_with(target)).count() > 1;
        let leaves: Vec<_> = built
            .iter()
            .map(|(_, mount, _, nested)| nested.is_empty() && !holds_point(&mount.target))
            .collect();
        masks.sort_by_key(|path| Reverse(depth(path)));
        let mut placed = Vec::new();
        let mut covers = Vec::new();
        let mut mask_above = |limit: usize| {
            while let Some(path) = masks.pop_if(|path| depth(path) < limit) {
                covers.extend(mask(&path).context(format_args!("hide {path:?}"))?);
            }
            io::Result::Ok(())
        };
        for ((index, mount, tree, nested), is_leaf) in built.into_iter().zip(leaves) {
            mask_above(depth(&mount.target))?;
            // A new root takes along /proc, /dev and all else that the sandbox has.
            let inside = if is_root(&mount.target) { clone_children(&mount.target)? } else { nested };
            install(&tree.mount, &mount.target, inside).context(format_args!("mount {:?}", mount.target))?;
            // The accounts of a new root are mounted later.
            placed.push((index, Attached { is_leaf: is_leaf && root.is_none(), ..tree }));
        }
        mask_above(usize::MAX)?;
        placed.sort_by_key(|(index, _)| *index);
        self.attached = placed.into_iter().map(|(_, attached)| attached).collect();
        self.implied = self.attached.split_off(mounts.len());
        account.map_or(Ok(()), |account| self.supply_account(account))?;

        for (link, target) in links {
            restore_link(&link, &target).context(format_args!("recreate the symlink {link:?}"))?;
        }
        // Masks become read-only last, since mount points and links may have been made in them.
        covers.iter().try_for_each(|cover| mounting::set_read_only(cover, false))
    }

    /// As `Request::MountDetached`.
    pub fn detached(&self, mount: &Mount) -> io::Result<OwnedFd> {
        Ok(self.on_host(|| self.build(mount))?.mount)
    }

    /// Replaces these mounts, keeping those inside them. `prepare` runs once nothing can fail.
    pub fn swap(
        &mut self,
        mounts: &[(usize, Mount)],
        detached: Vec<OwnedFd>,
        prepare: impl FnOnce(),
    ) -> io::Result<()> {
        let on_disk =
            |mount| Attached { mount, is_overlay: true, memory: None, _discarded: None, is_leaf: false };
        let built: Vec<_> = if detached.len() == mounts.len() {
            detached.into_iter().map(on_disk).collect()
        } else {
            self.on_host(|| mounts.iter().map(|(_, mount)| self.build(mount)).collect())?
        };
        prepare();
        for ((index, _), new) in mounts.iter().zip(built) {
            // Only a rollback swaps an image.
            self.replace(*index, true, |_, _| new);
        }
        Ok(())
    }

    /// As `Request::RotateUpper`. Returns whether the new mount is in place.
    pub fn rotate_upper(&mut self, index: usize, new: &Mount, old: &Mount) -> bool {
        // The kernel refuses this while any file is open for writing, even one in transit on a socket.
        if mounting::reconfigure(&self.attached[index].mount, Some("ro")).is_err() {
            return false;
        }
        let MountSource::Overlay { layers: Layers { upper: Upper::Disk(directory), .. }, .. } = &old.source
        else {
            let swapped = self.swap(&[(index, new.clone())], Vec::new(), || {});
            let reopen = |_| mounting::reconfigure(&self.attached[index].mount, Some("rw")).expect(REMOUNT);
            return swapped.map_err(reopen).is_ok();
        };
        let mut changed = true;
        self.replace(index, false, |mounts, previous| {
            // First, or the kernel would warn that two overlays use one layer.
            drop(previous);
            let put_back = |_| {
                changed = false;
                execd_layers::allow_remount(directory).and_then(|()| mounts.build(old))
            };
            mounts.on_host(|| mounts.build(new).or_else(put_back)).expect(REMOUNT)
        });
        changed
    }

    /// Replaces one mount, and moves those inside it to its successor. They include masks, so any
    /// failure is a panic, which ends the sandbox.
    fn replace(
        &mut self,
        index: usize,
        is_rollback: bool,
        successor: impl FnOnce(&Self, Attached) -> Attached,
    ) {
        self.described_root = None;
        if self.is_image(index) {
            return self.replace_image(index, is_rollback, successor);
        }
        // The workload may have renamed a parent, so ask where each mount is now.
        let locate = |attached: &Attached| std::fs::read_link(fd_path(&attached.mount)).expect(REMOUNT);
        let mut places: Vec<_> = self.attached.iter().map(locate).collect();
        let target = places.remove(index);
        let previous = self.attached.remove(index);
        let inside = if previous.is_leaf { Vec::new() } else { clone_children(&target).expect(REMOUNT) };
        if !is_root(&target) {
            mounting::detach(&previous.mount).expect(REMOUNT);
        }
        let new = Attached { is_leaf: inside.is_empty(), ..successor(self, previous) };
        install(&new.mount, &target, inside).expect(REMOUNT);
        for (attached, place) in
            self.attached.iter_mut().zip(places).filter(|(_, place)| place.starts_with(&target))
        {
            attached.mount = open_exact(&place).expect(REMOUNT);
        }
        self.attached.insert(index, new);
    }

    /// The reply to a request that may have changed the mounts.
    pub fn describe(&mut self, changed: bool) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let in_memory =
            (0..self.attached.len()).filter(|index| self.attached[*index].memory.is_some()).collect();
        let mounts = self.attached.iter().map(|attached| &attached.mount);
        let memory = self.attached.iter().flat_map(|attached| &attached.memory);
        let root = &*self.described_root.insert(open_exact(Path::new("/"))?);
        let handles: Vec<_> = std::iter::once(root).chain(mounts).chain(memory).collect();
        let numbers = handles.iter().map(|handle| handle.as_raw_fd()).collect();
        let copies = handles.into_iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?;
        Ok((Reply::Mounted { in_memory, changed, numbers }, copies))
    }

    pub fn refresh(&self) -> io::Result<()> {
        let mut overlays = self.attached.iter().chain(&self.implied).filter(|attached| attached.is_overlay);
        overlays
            .try_for_each(|overlay| mounting::reconfigure(&overlay.mount, None))
            .context("refresh an overlay")
    }

    /// The kernel's id of each of these mounts.
    pub fn ids(&self, indices: &[usize]) -> io::Result<Vec<u64>> {
        let id = |index: &usize| {
            Ok(statx(&self.attached[*index].mount, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
        };
        indices.iter().map(id).collect()
    }

    /// Call it only in the host's namespace copy.
    fn build(&self, mount: &Mount) -> io::Result<Attached> {
        self.build_on(mount, |max_bytes| scratch::layer_memory(max_bytes, self.memory_limit))
    }

    /// `memory` gives the tmpfs for a layer in memory.
    fn build_on(
        &self,
        mount: &Mount,
        memory: impl FnOnce(u64) -> io::Result<OwnedFd>,
    ) -> io::Result<Attached> {
        let path = &mount.host_path;
        let id_map = self.id_maps.iter().find(|known| Some(known.owners) == mount.owner_map);
        let (Layers { upper, lower_layers, stored }, nested) = match &mount.source {
            MountSource::Bind { writable } => {
                let flags = mounting::bind_flags(self.host.is_container);
                let mount = mounting::bind_with(flags, path, *writable, !is_root(path))
                    .context(format_args!("bind {path:?}"))?;
                id_map
                    .map_or(Ok(()), |id_map| id_map.apply(&mount))
                    .context(format_args!("bind {path:?}"))?;
                return Ok(Attached {
                    mount,
                    is_overlay: false,
                    memory: None,
                    _discarded: None,
                    is_leaf: false,
                });
            }
            MountSource::Overlay { layers, nested } => (layers, nested),
        };
        let bottom = stored.as_deref().unwrap_or(std::slice::from_ref(path));
        let is_in_memory = matches!(upper, Upper::Memory { .. }) && self.discarded_layers.is_none();
        if id_map.is_some()
            || is_in_memory && mounting::layers_must_be_attached()
            || lower_layers.len() + bottom.len() > mounting::MAX_SHORT_LOWERS
        {
            // Other inits share the copy of the host's namespace, so the layers are attached in a temporary one.
            unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
        }
        let open = |path: &PathBuf| open_exact(path).context(format_args!("open {path:?}"));
        let lowers = lower_layers.iter().chain(bottom).map(open).collect::<io::Result<Vec<_>>>()?;
        let on_disk = |layer: &OwnedFd| match id_map {
            Some(id_map) => id_map.overlay(&lowers, layer),
            None => mounting::overlay(&lowers, layer),
        };
        let mut discarded = None;
        let overlay = match (upper, &self.discarded_layers) {
            (Upper::Disk(layer), _) => on_disk(&open(layer)?).map(|mount| (mount, None)),
            (Upper::Memory { .. }, Some(layers)) => {
                let (layer, directory) = layers.add(&lowers[0])?;
                discarded = Some(layer);
                on_disk(&directory).map(|mount| (mount, Some(directory)))
            }
            (Upper::Memory { max_bytes }, None) => match id_map {
                Some(id_map) => id_map.overlay_in_memory(&lowers, memory(*max_bytes)?),
                None => mounting::overlay_in_memory(&lowers, memory(*max_bytes)?),
            }
            .map(|(mount, memory)| (mount, Some(memory))),
        };
        let overlay = overlay.and_then(|(mount, memory)| {
            if self.host.is_container {
                mounting::allow_setuid(&mount)?;
            }
            Ok(Attached { mount, is_overlay: true, memory, _discarded: discarded, is_leaf: false })
        });
        match nested.first().filter(|_| overlay.is_err() && !user_namespace::is_initial()) {
            Some(inner) => overlay
                .context(format_args!("overlay {path:?} without root, as {inner:?} is mounted inside it")),
            None => overlay.context(format_args!("mount an overlay on {path:?}")),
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
    let MountSource::Overlay { nested, .. } = &mount.source else { return Vec::new() };
    let copy = |path: &PathBuf| Some((path.clone(), mounting::bind(path, false, true).ok()?));
    nested.iter().filter(|_| !is_root(&mount.target)).filter_map(copy).collect()
}

/// Copies of the sandbox's mounts inside `directory`.
fn clone_children(directory: &Path) -> io::Result<Trees> {
    let mut trees = Vec::new();
    for path in MountTable::read()?.children(directory) {
        match open_exact(&path) {
            // Listed, but covered by a later mount, which may have a file of that name itself.
            Err(Errno::NOENT) => {}
            Ok(found) if !stat(&found, "")?.is_mount_point => {}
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
pub fn mask(path: &Path) -> io::Result<Option<OwnedFd>> {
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
