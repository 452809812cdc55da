//! Copies a stack into one new layer. The filesystem shares the content with the originals if it can.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fs::{may_mount, set_times};
use execd_sys::process::{SubordinateIds, own_ids};
use rustix::fs::{AtFlags, FileType, Mode, linkat, mkdirat, mknodat};

use super::{Stack, Step};
use crate::attributes::{Attributes, is_privileged_xattr};
use crate::copy::copy_with;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::frame::Leaf;
use crate::lookup::{LevelDir, Lookup};
use crate::markers::Markers;
use crate::overlay::UPPER;
use crate::snapshot::{LayerSnapshot, SnapshotSpace};
use crate::store::LowerLayer;
use crate::tree;

/// A directory with one name for each file that has hard links. It is removed once the copy is done.
const LINKS: &str = "links";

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
    let reserved = space.layer_store.reserve();
    fs::create_dir_all(reserved.directory().join(LINKS)).context("make a layer")?;
    let layer_dir = Directory::open(&reserved.directory(), Need::Write)?;
    let mut copier = Copier {
        markers: stack.lookup.markers,
        has_deletions: !stack.is_whole,
        is_root: may_mount(),
        links: layer_dir.existing_child(LINKS.as_ref(), Need::Write)?,
        linked: HashMap::new(),
        parents: vec![layer_dir],
    };
    let mut bytes = 0;
    SubordinateIds::with_access(|| {
        stack.visit(|path, step| {
            bytes += match &step {
                Step::Leaf(Leaf { meta, .. }) if !copier.linked.contains_key(&(meta.dev, meta.inode)) => {
                    tree::weight(meta.allocated)
                }
                Step::Leave(_) => 0,
                _ => tree::weight(0),
            };
            if bytes > space.room {
                return Err(LayerError::OverQuota);
            }
            let name = path.file_name().unwrap_or(UPPER.as_ref());
            Ok(copier.take(name, step).context(format_args!("copy {:?}", Path::new(".").join(path)))?)
        })?;
        Ok::<_, LayerError>(tree::remove(&copier.parents[0], LINKS.as_ref())?)
    })?;
    let bytes = tree::usage(&reserved.files());
    Ok(reserved.share(bytes))
}

struct Copier {
    markers: Markers,
    has_deletions: bool,
    is_root: bool,
    links: Directory,
    /// By device and inode.
    linked: HashMap<(u64, u64), OsString>,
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
                directory.set_attributes(&self.settable(original.attributes()?))?;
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
        (leaf.meta.uid, leaf.meta.gid) = self.owner(leaf.meta.uid, leaf.meta.gid);
        let copy = |to: &Directory, name: &OsStr| {
            copy_with(&leaf, to, name, |file, attributes| self.settable(attributes).apply(file).map(drop))
                .map(drop)
        };
        if leaf.meta.links < 2 {
            return copy(self.here(), &leaf.name);
        }
        let key = (leaf.meta.dev, leaf.meta.inode);
        if !self.linked.contains_key(&key) {
            let name = OsString::from(self.linked.len().to_string());
            copy(&self.links, &name)?;
            self.linked.insert(key, name);
        }
        Ok(linkat(&self.links, &self.linked[&key], self.here(), &leaf.name, AtFlags::empty())?)
    }

    /// Without root, the daemon keeps for itself what it cannot give to the same owner.
    fn owner(&self, uid: u32, gid: u32) -> (u32, u32) {
        if self.is_root {
            return (uid, gid);
        }
        let (own_uid, own_gid) = own_ids();
        let inside = SubordinateIds::get().map_or((None, None), |ids| ids.in_container(uid, gid));
        (inside.0.map_or(own_uid, |_| uid), inside.1.map_or(own_gid, |_| gid))
    }

    fn settable(&self, mut attributes: Attributes) -> Attributes {
        (attributes.uid, attributes.gid) = self.owner(attributes.uid, attributes.gid);
        attributes.xattrs.retain(|(name, _)| self.is_root || !is_privileged_xattr(name));
        attributes
    }
}
