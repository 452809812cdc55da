//! One session's layers over one workspace: making, opening and measuring them.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::HasView;
use execd_sys::fs::may_mount;
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

use crate::commit::{self};
use crate::directory::{Directory, Need};
use crate::meta::{self, Attributes, Markers, Time};
use crate::overlay::{Layers, Upper};
use crate::store::{LayerStore, LowerLayer};
use crate::tree;
use crate::workspace::{self, DirectoryId};

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
const ORIGIN: &str = "origin.json";

#[derive(Debug, thiserror::Error)]
pub enum LayerError {
    /// The operation would be wrong or unsafe. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// `paths` holds the first thousand.
    #[error("the workspace has changed at {count} of the paths to commit; nothing was committed")]
    Conflict { count: usize, paths: Vec<PathBuf> },
    #[error("the diff would exceed diff_max_bytes ({limit})")]
    TooLarge { limit: u64 },
    #[error("there are more than {limit} changes to list")]
    TooMany { limit: usize },
    #[error(
        "the checkpoint's copy would take the session's layers past their cap; delete a checkpoint first"
    )]
    OverQuota,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Bounds the paths that one operation keeps in memory. Long names, nested deeply, cost a layer
/// little, but each path below them repeats them all.
#[derive(Default)]
pub(crate) struct NameBudget(usize);

impl NameBudget {
    const MAX_MIB: usize = 256;

    pub(crate) fn spend(&mut self, directory: &Path, name: &OsStr) -> Result<(), LayerError> {
        self.0 += directory.as_os_str().len() + name.len();
        if self.0 <= Self::MAX_MIB << 20 {
            return Ok(());
        }
        Err(LayerError::Refused(format!("the changed paths add up to more than {} MiB", Self::MAX_MIB)))
    }
}

/// What a layer was made over. This is part of the state directory's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub workspace: PathBuf,
    /// Paths in the workspace that a mount or a mask hid from the session.
    pub(crate) covered: Vec<PathBuf>,
    pub(crate) inode: u64,
    pub(crate) born: Option<Time>,
    /// The layer's root as it started out, to tell whether the session changed it.
    pub(crate) root: Attributes,
    pub(crate) root_modified: Time,
    pub(crate) markers: Markers,
    /// What the index of a repository at the workspace's root staged.
    #[serde(default)]
    pub(crate) git_index: Option<commit::IndexDigest>,
    /// The workspace's device. It is not stored, since a reboot or a remount may change it.
    #[serde(skip)]
    pub(crate) device: Option<u64>,
    /// Whether the layer is read without its workspace.
    #[serde(skip)]
    pub(crate) is_lost: bool,
}

impl Origin {
    pub(crate) fn workspace_id(&self) -> DirectoryId {
        DirectoryId { device: self.device, inode: self.inode, btime: self.born }
    }

    /// Refuses if the workspace is lost.
    pub(crate) fn open_workspace(&self, need: Need) -> Result<Directory, LayerError> {
        self.workspace_id().open(&self.workspace, need)
    }
}

/// The content of `origin.json`.
#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(flatten)]
    origin: Arc<Origin>,
    /// Names on the shelf, newest first.
    frozen: Vec<String>,
}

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
    pub origin: Arc<Origin>,
    pub top: UpperLocation,
    /// Newest first.
    pub frozen: Vec<Arc<LowerLayer>>,
}

pub(crate) fn random_name() -> String {
    let [high, low] = [(); 2].map(|()| RandomState::new().hash_one(()));
    format!("{high:016x}{low:016x}")
}

/// Only what has such a name is ever cleared away, in case the directory holds someone else's files.
pub(crate) fn is_random_name(name: &OsStr) -> bool {
    name.len() == 32 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
}

/// Makes `upper` and `work` in `home`. The root of an overlay shows the attributes of `upper`,
/// so that takes those of `beneath`.
fn make_directories(home: &Path, beneath: &Directory) -> io::Result<()> {
    for name in [UPPER, WORK] {
        fs::DirBuilder::new().mode(0o700).create(home.join(name))?;
    }
    let (mut attributes, mut upper) =
        (beneath.attributes()?, Directory::open(&home.join(UPPER), Need::Write)?);
    attributes.xattrs.retain(|(name, _)| !meta::is_privileged_xattr(name));
    if upper.set_attributes(&attributes).is_err() {
        // Without root, the layer cannot be given to another owner.
        let own = upper.meta()?;
        upper.set_attributes(&Attributes { uid: own.uid, gid: own.gid, xattrs: Vec::new(), ..attributes })?;
    }
    meta::set_times(&upper, beneath.meta()?.times())
}

/// As `make_directories`, in a tmpfs that exists.
pub fn furnish(home: &Path, beneath: &Path) -> io::Result<()> {
    make_directories(home, &Directory::open(beneath, Need::Read)?)
}

pub(crate) fn make_home(home: &Path, beneath: &Directory) -> io::Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(home);
    made.and_then(|()| make_directories(home, beneath)).context("make a layer")
}

impl Layer {
    pub fn create(top: UpperLocation, workspace: &Path, covered: Vec<PathBuf>) -> io::Result<Self> {
        let make = || {
            let lower = Directory::reopen(workspace::open_path(CWD, workspace)?, Need::Read)?;
            let id = DirectoryId::of(&lower)?;
            let git_index = commit::root_digest(&lower);
            let root = match &top {
                UpperLocation::Disk(home) => {
                    make_home(home, &lower)?;
                    Directory::open(&home.join(UPPER), Need::Read)?
                }
                UpperLocation::Memory { .. } => lower,
            };
            let origin = Origin {
                workspace: workspace.into(),
                covered,
                inode: id.inode,
                born: id.btime,
                device: id.device,
                is_lost: false,
                git_index,
                root: root.attributes()?,
                root_modified: root.meta()?.modified,
                markers: if may_mount() { Markers::Trusted } else { Markers::User },
            };
            let layer = Self { origin: Arc::new(origin), top, frozen: Vec::new() };
            layer.record().map(|()| layer)
        };
        make().context(format_args!("make a layer over {workspace:?}"))
    }

    pub(crate) fn record(&self) -> io::Result<()> {
        let Some(directory) = self.directory() else { return Ok(()) };
        let frozen = self.frozen.iter().map(|frozen| frozen.name().into()).collect();
        fs::write(
            directory.join(ORIGIN),
            serde_json::to_vec(&Record { origin: self.origin.clone(), frozen })?,
        )
    }

    pub fn open(directory: PathBuf, shelf: &Arc<LayerStore>) -> io::Result<Self> {
        let Record { origin, frozen } = serde_json::from_slice(&fs::read(directory.join(ORIGIN))?)?;
        let frozen = frozen.into_iter().map(|name| shelf.load(name)).collect::<io::Result<_>>()?;
        Ok(Self { origin, top: UpperLocation::Disk(directory), frozen })
    }

    /// The same layer once no sandbox has it mounted. Its workspace's filesystem can then be mounted
    /// again under another device number.
    pub fn unmounted(&self) -> Self {
        Self { origin: Arc::new(Origin { device: None, ..Origin::clone(&self.origin) }), ..self.clone() }
    }

    /// Where its top is, if that is on disk.
    pub fn directory(&self) -> Option<&Path> {
        match &self.top {
            UpperLocation::Disk(directory) => Some(directory),
            UpperLocation::Memory { .. } => None,
        }
    }

    /// What a sandbox needs to mount it.
    pub fn layers(&self) -> Layers {
        let upper = match &self.top {
            UpperLocation::Disk(directory) => Upper::Disk(directory.clone()),
            UpperLocation::Memory { max_bytes, .. } => Upper::Memory { max_bytes: *max_bytes },
        };
        Layers { upper, frozen: self.frozen.iter().map(|frozen| frozen.directory().join(UPPER)).collect() }
    }

    /// The disk space that its top's files take.
    pub fn usage(&self) -> u64 {
        self.directory().map_or(0, |directory| tree::usage(&directory.join(UPPER)))
    }

    pub(crate) fn open_home(&self, need: Need) -> io::Result<Directory> {
        match &self.top {
            UpperLocation::Disk(directory) => Directory::open(directory, need),
            UpperLocation::Memory { owner, index, .. } => {
                let view = owner.upgrade().and_then(|owner| owner.view());
                let memory = view.as_ref().and_then(|view| view.memory.get(index));
                Directory::open(
                    &fd_path(memory.ok_or_else(|| io::Error::other("its sandbox has ended"))?),
                    need,
                )
            }
        }
    }

    /// The root of the top, which is level 0, or of a frozen layer.
    pub(crate) fn open_level(&self, level: usize) -> io::Result<Directory> {
        match level.checked_sub(1) {
            Some(index) => Directory::open(&self.frozen[index].directory().join(UPPER), Need::Read),
            None => {
                self.open_home(Need::Read).and_then(|home| home.existing_child(UPPER.as_ref(), Need::Read))
            }
        }
        .context("open the layer")
    }

    pub(crate) fn open_workspace(&self, need: Need) -> Result<Directory, LayerError> {
        self.origin.open_workspace(need)
    }
}
