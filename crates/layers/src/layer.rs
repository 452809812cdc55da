//! One session's layers over one workspace: making, opening and measuring them.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::{HasView, set_times};
use execd_sys::process::{SubordinateIds, own_ids};

use crate::attributes::{Attributes, is_privileged_xattr};
use crate::directory::{Directory, Need};
use crate::git_index;
use crate::lookup::Lookup;
use crate::lower::Lower;
use crate::markers::Markers;
use crate::origin::{self, LayerOrigin};
use crate::overlay::{Layers, UPPER, Upper, WORK};
use crate::store::{LayerStore, LowerLayer};
use crate::stored::Stored;
use crate::tree;

/// Where a session's writes go.
#[derive(Clone)]
pub enum UpperLocation {
    Disk(PathBuf),
    /// The tmpfs that `owner` has for its mount at `index`.
    Memory {
        max_bytes: u64,
        owner: Weak<dyn HasView>,
        index: usize,
    },
}

/// All of a session's changes to one workspace.
#[derive(Clone)]
pub struct Layer {
    pub origin: Arc<LayerOrigin>,
    pub upper: UpperLocation,
    /// Newest first.
    pub lower_layers: Vec<Arc<LowerLayer>>,
}

/// Makes `upper` and `work` in `layer_dir`. The root of an overlay shows the attributes of `upper`,
/// so `upper` gets those of `beneath`.
fn make_directories(layer_dir: &Path, beneath: &Directory) -> io::Result<()> {
    for name in [UPPER, WORK] {
        fs::DirBuilder::new().mode(0o700).create(layer_dir.join(name))?;
    }
    let attributes = beneath.attributes()?;
    // A container's user may own it.
    let is_foreign = (attributes.uid, attributes.gid) != own_ids();
    let copy = || copy_root_attributes(layer_dir, beneath, attributes);
    if is_foreign { SubordinateIds::with_access(copy) } else { copy() }
}

fn copy_root_attributes(layer_dir: &Path, beneath: &Directory, mut attributes: Attributes) -> io::Result<()> {
    let mut upper = Directory::open(&layer_dir.join(UPPER), Need::Write)?;
    attributes.xattrs.retain(|(name, _)| !is_privileged_xattr(name));
    if upper.set_attributes(&attributes).is_err() {
        // Without root, the layer cannot be given to another owner.
        let own = upper.meta()?;
        upper.set_attributes(&Attributes { uid: own.uid, gid: own.gid, xattrs: Vec::new(), ..attributes })?;
    }
    set_times(&upper, beneath.meta()?.times())
}

/// Makes `upper` and `work` in a tmpfs that is already mounted.
pub fn init_memory_layer(layer_dir: &Path, beneath: &Path) -> io::Result<()> {
    make_directories(layer_dir, &Directory::open(beneath, Need::Read)?)
}

pub(crate) fn create_layer_dir(layer_dir: &Path, beneath: &Directory) -> io::Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(layer_dir);
    made.and_then(|()| make_directories(layer_dir, beneath)).context("make a layer")
}

impl Layer {
    pub fn create(upper: UpperLocation, workspace: &Path, covered: Vec<PathBuf>) -> io::Result<Self> {
        Self::create_over(upper, workspace, covered, || Lower::open_host_dir(workspace))
    }

    /// A layer over stored ones, for an overlay that is mounted at `mount_path`. The host's directory at
    /// that path plays no part.
    pub fn create_on(
        upper: UpperLocation,
        mount_path: &Path,
        stored: Stored,
        covered: Vec<PathBuf>,
    ) -> io::Result<Self> {
        let open = || stored.open_top().map(|root| (Lower::Stored(stored), root));
        Self::create_over(upper, mount_path, covered, open)
    }

    fn create_over(
        upper: UpperLocation,
        workspace: &Path,
        covered: Vec<PathBuf>,
        open_lower: impl FnOnce() -> io::Result<(Lower, Directory)>,
    ) -> io::Result<Self> {
        let make = || {
            let (lower, lower_root) = open_lower()?;
            // Only a commit uses it.
            let git_index = lower.host_dir().and_then(|_| git_index::root_digest(&lower_root));
            let root = match &upper {
                UpperLocation::Disk(layer_dir) => {
                    create_layer_dir(layer_dir, &lower_root)?;
                    Directory::open(&layer_dir.join(UPPER), Need::Read)?
                }
                UpperLocation::Memory { .. } => lower_root,
            };
            let origin = LayerOrigin {
                workspace: workspace.into(),
                lower,
                covered,
                git_index: Arc::new(git_index.into()),
                root: root.attributes()?,
                root_mtime: root.meta()?.mtime,
                markers: Markers::of_this_daemon(),
                fork_layers: Vec::new(),
            };
            let layer = Self { origin: Arc::new(origin), upper, lower_layers: Vec::new() };
            layer.record().map(|()| layer)
        };
        make().context(format_args!("make a layer over {workspace:?}"))
    }

    /// The stored layers under it, if it does not lie on a directory of the host.
    pub fn stored(&self) -> Option<&Stored> {
        self.origin.lower.stored()
    }

    pub fn is_stored(&self) -> bool {
        self.stored().is_some()
    }

    /// The first level under the session's own layers.
    pub(crate) fn bottom_level(&self) -> usize {
        self.lower_layers.len() + 1
    }

    pub(crate) fn lookup(&self) -> Lookup {
        let stored = self.stored().map_or(0, |stored| stored.directories().len());
        Lookup { markers: self.origin.markers, workspace_level: self.bottom_level() + stored }
    }

    /// Writes `origin.json`, if the layer is on disk.
    pub(crate) fn record(&self) -> io::Result<()> {
        self.directory().map_or(Ok(()), |directory| self.write_origin(&directory.join(origin::FILE_NAME)))
    }

    fn write_origin(&self, path: &Path) -> io::Result<()> {
        self.origin.write(path, &self.lower_layers)
    }

    /// Whether `check_git_index` has anything to do. This does not block.
    pub fn has_git_index(&self) -> bool {
        self.origin.git_index().is_some()
    }

    /// Call it whenever the session is about to see the workspace as it is now.
    ///
    /// A commit ignores a git index that stages what the workspace's did when the session began. That
    /// would lose a write once the session has made its index from a later one, so this forgets the
    /// original if the session has no index of its own yet, and the workspace's has changed.
    pub fn check_git_index(&self) {
        let Some(original) = self.origin.git_index() else { return };
        let Ok(workspace) = self.origin.lower.open() else { return };
        let has_index = |level| {
            let git = self.open_level(level).ok()?.child(".git", Need::Read).ok()??;
            git.stat("index".as_ref()).ok()?
        };
        if git_index::root_digest(&workspace) == Some(original)
            || (0..=self.lower_layers.len()).any(|level| has_index(level).is_some())
        {
            return;
        }
        *self.origin.git_index.lock() = None;
        // A retained layer can be committed after a restart.
        if let Some(path) = self.directory().map(|directory| directory.join(origin::FILE_NAME)) {
            let draft = path.with_extension("new");
            if let Err(error) = self.write_origin(&draft).and_then(|()| fs::rename(&draft, &path)) {
                tracing::warn!(%error, "cannot record that the workspace's git index has changed");
            }
        }
    }

    /// Opens a layer that is on disk. The caller must pin any stored layers under it.
    pub fn open(directory: PathBuf, layer_store: &Arc<LayerStore>) -> io::Result<Self> {
        let (origin, lower_layers) = LayerOrigin::read(&directory, layer_store)?;
        Ok(Self { origin: Arc::new(origin), upper: UpperLocation::Disk(directory), lower_layers })
    }

    /// The same layer once no sandbox has it mounted. Its workspace's filesystem can then be mounted
    /// again under another device number.
    pub fn unmounted(&self) -> Self {
        self.with_lower(self.origin.lower.unmounted())
    }

    pub(crate) fn with_lower(&self, lower: Lower) -> Self {
        Self { origin: Arc::new(LayerOrigin { lower, ..LayerOrigin::clone(&self.origin) }), ..self.clone() }
    }

    /// Where its upper layer is, if that is on disk.
    pub fn directory(&self) -> Option<&Path> {
        match &self.upper {
            UpperLocation::Disk(directory) => Some(directory),
            UpperLocation::Memory { .. } => None,
        }
    }

    /// What a sandbox needs to mount it.
    pub fn layers(&self) -> Layers {
        let upper = match &self.upper {
            UpperLocation::Disk(directory) => Upper::Disk(directory.clone()),
            UpperLocation::Memory { max_bytes, .. } => Upper::Memory { max_bytes: *max_bytes },
        };
        Layers {
            upper,
            lower_layers: self.lower_layers.iter().map(|layer| layer.directory().join(UPPER)).collect(),
            stored: self.stored().map(|stored| stored.directories().into()),
        }
    }

    /// The disk space that its upper layer's files take.
    pub fn usage(&self) -> u64 {
        self.directory().map_or(0, |directory| tree::usage(&directory.join(UPPER)))
    }

    pub(crate) fn open_layer_dir(&self, need: Need) -> io::Result<Directory> {
        match &self.upper {
            UpperLocation::Disk(directory) => Directory::open(directory, need),
            UpperLocation::Memory { owner, index, .. } => {
                let view = owner.upgrade().map(|owner| owner.view()).transpose()?;
                let memory = view.as_ref().and_then(|view| view.memory.get(index));
                Directory::open(
                    &fd_path(memory.ok_or_else(|| io::Error::other("its sandbox has ended"))?),
                    need,
                )
            }
        }
    }

    /// The root of the upper layer, which is level 0, or of a lower layer.
    pub(crate) fn open_level(&self, level: usize) -> io::Result<Directory> {
        match level.checked_sub(1) {
            Some(index) => Directory::open(&self.lower_layers[index].directory().join(UPPER), Need::Read),
            None => self
                .open_layer_dir(Need::Read)
                .and_then(|layer_dir| layer_dir.existing_child(UPPER.as_ref(), Need::Read)),
        }
        .context("open the layer")
    }
}
