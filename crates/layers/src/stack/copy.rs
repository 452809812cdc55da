//! Copies a stack into one new layer. The filesystem shares the content with the originals if it can.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fs::{may_mount, set_times};
use execd_sys::process::{SubordinateIds, own_ids};
use rustix::fs::{FileType, Mode, mkdirat, mknodat};

use super::{Stack, Step};
use crate::attributes::{Attributes, is_privileged_xattr};
use crate::copy::copy_with;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::frame::Leaf;
use crate::link_stage::LinkStage;
use crate::lookup::{LevelDir, Lookup};
use crate::markers::Markers;
use crate::overlay::UPPER;
use crate::snapshot::{LayerSnapshot, SnapshotSpace};
use crate::store::LowerLayer;
use crate::tree;

impl LayerSnapshot {
    /// The path at which its overlay was mounted.
    pub fn mount_path(&self) -> &Path {
        &self.origin.workspace
    }

    /// One layer with all that the overlay showed, the workspace's own files included. `protected` is as
    /// for a walk. Those paths, and those that a mount covered, are left out or empty.
    pub fn copy_whole(
        &self,
        protected: &[PathBuf],
        space: SnapshotSpace,
    ) -> Result<Arc<LowerLayer>, LayerError> {
        let lower = &self.origin.lower;
        let mut roots = Vec::new();
        for (level, layer) in self.lower_layers.iter().enumerate() {
            roots.push(LevelDir { level, directory: Rc::new(Directory::open(&layer.files(), Need::Read)?) });
        }
        let workspace_level = roots.len() + lower.stored().map_or(0, |stored| stored.directories().len());
        roots.extend(lower.open_levels(roots.len())?);
        let protected = if lower.stored().is_some() { &[] } else { protected };
        let stack = Stack {
            lookup: Lookup { markers: self.origin.markers, workspace_level },
            roots,
            is_whole: true,
            skipped: [protected, &self.origin.covered].concat(),
        };
        copy_stack(stack, space)
    }
}

/// One layer that changes what lies under it as `layers` do, which are newest first.
pub fn merge_layers(layers: &[Arc<LowerLayer>], space: SnapshotSpace) -> Result<Arc<LowerLayer>, LayerError> {
    let directories: Vec<_> = layers.iter().map(|layer| layer.files()).collect();
    copy_stack(Stack::of(&directories, false)?, space)
}

fn copy_stack(stack: Stack, space: SnapshotSpace) -> Result<Arc<LowerLayer>, LayerError> {
    // The store counts the copy as it grows, so that simultaneous ones share the room.
    let ceiling = space.layer_store.bytes().saturating_add(space.room);
    let mut reserved = space.layer_store.reserve();
    fs::create_dir_all(reserved.directory()).context("make a layer")?;
    let layer_dir = Directory::open(&reserved.directory(), Need::Write)?;
    let mut copier = Copier {
        markers: stack.lookup.markers,
        has_deletions: !stack.is_whole,
        owners: Owners { is_root: may_mount() },
        links: LinkStage::create(&layer_dir)?,
        parents: vec![layer_dir],
    };
    SubordinateIds::with_access(|| {
        stack.visit(|path, step| {
            let added = match &step {
                Step::Leaf(Leaf { meta, .. }) if !copier.links.has((meta.dev, meta.inode)) => {
                    tree::weight(meta.allocated)
                }
                Step::Leave(_) => 0,
                _ => tree::weight(0),
            };
            if !reserved.grow(added, ceiling) {
                return Err(LayerError::OverQuota);
            }
            let name = path.file_name().unwrap_or(UPPER.as_ref());
            Ok(copier.take(name, step).context(format_args!("copy {:?}", Path::new(".").join(path)))?)
        })?;
        Ok::<_, LayerError>(copier.links.remove(&copier.parents[0])?)
    })?;
    let bytes = tree::usage(&reserved.files());
    Ok(reserved.share(bytes))
}

struct Copier {
    markers: Markers,
    has_deletions: bool,
    owners: Owners,
    /// By device and inode.
    links: LinkStage<(u64, u64)>,
    /// The layer's own directory comes first.
    parents: Vec<Directory>,
}

impl Copier {
    fn here(&self) -> &Directory {
        self.parents.last().expect("the layer's directory is never left")
    }

    fn take(&mut self, name: &OsStr, step: Step) -> io::Result<()> {
        match step {
            Step::Enter { is_opaque, .. } => {
                mkdirat(self.here(), name, Mode::RWXU)?;
                let directory = self.here().existing_child(name, Need::Write)?;
                if is_opaque {
                    self.markers.make_opaque(&directory)?;
                }
                if self.has_deletions && self.parents.len() > 1 {
                    // Without this mark, an overlay lists the whiteouts of a directory that merges with no other.
                    self.markers.mark_as_copy(&directory)?;
                }
                self.parents.push(directory);
            }
            Step::Leave(original) => {
                let mut directory = self.parents.pop().expect("each leave follows an enter");
                directory.set_attributes(&self.owners.settable(original.attributes()?))?;
                set_times(&directory, original.meta()?.times())?;
            }
            Step::Leaf(leaf) => match self.leaf(leaf) {
                // A workspace's file may go at any time.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                copied => copied?,
            },
            Step::Deleted => mknodat(self.here(), name, FileType::CharacterDevice, Mode::empty(), 0)?,
            // It may serve as a mount point again.
            Step::Skipped(meta) if meta.is_dir() => mkdirat(self.here(), name, Mode::from_raw_mode(0o755))?,
            Step::Skipped(_) => {}
        }
        Ok(())
    }

    fn leaf(&mut self, mut leaf: Leaf) -> io::Result<()> {
        if matches!(leaf.meta.kind, FileType::CharacterDevice | FileType::BlockDevice) {
            // No session can open one.
            return Ok(());
        }
        let owners = self.owners;
        (leaf.meta.uid, leaf.meta.gid) = owners.owner(leaf.meta.uid, leaf.meta.gid);
        let copy = |to: &Directory, name: &OsStr| {
            copy_with(&leaf, to, name, |file, attributes| owners.settable(attributes).apply(file).map(drop))
                .map(drop)
        };
        let here = self.parents.last().expect("the layer's directory is never left");
        if leaf.meta.links < 2 {
            return copy(here, &leaf.name);
        }
        self.links.link((leaf.meta.dev, leaf.meta.inode), here, &leaf.name, copy)
    }
}

#[derive(Clone, Copy)]
struct Owners {
    is_root: bool,
}

impl Owners {
    /// Without root, the daemon keeps for itself what it cannot give to the same owner.
    fn owner(self, uid: u32, gid: u32) -> (u32, u32) {
        if self.is_root {
            return (uid, gid);
        }
        let (own_uid, own_gid) = own_ids();
        let inside = SubordinateIds::get().map_or((None, None), |ids| ids.in_container(uid, gid));
        (inside.0.map_or(own_uid, |_| uid), inside.1.map_or(own_gid, |_| gid))
    }

    fn settable(self, mut attributes: Attributes) -> Attributes {
        (attributes.uid, attributes.gid) = self.owner(attributes.uid, attributes.gid);
        attributes.xattrs.retain(|(name, _)| self.is_root || !is_privileged_xattr(name));
        attributes
    }
}
