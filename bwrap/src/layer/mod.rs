//! Copy-on-write layers on disk: making, measuring, exporting, committing and removing them.
//!
//! A layer is a directory with an overlay's `upper` and `work`, its `origin.json`, and the `ledger`
//! of its last commit.
//!
//! Everything here blocks, works through open directories, and follows no symlink.

mod commit;
mod diff;
mod directory;
mod ledger;
mod meta;
mod tree;
mod walk;

use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::commit::{CommitOptions, CommitReport, Dropped};
pub use self::diff::Export;
use self::directory::{Directory, Need};
use self::meta::{Attributes, Markers, Time};
pub use self::tree::remove_tree;
use crate::{Context, may_mount};

pub(crate) const UPPER: &str = "upper";
pub(crate) const WORK: &str = "work";
const ORIGIN: &str = "origin.json";

#[derive(Debug, thiserror::Error)]
pub enum LayerError {
    /// The operation would be wrong or unsafe. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    #[error("the diff would exceed diff_max_bytes ({limit})")]
    TooLarge { limit: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What a layer was made over. This is part of the state directory's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub workspace: PathBuf,
    /// Paths in the workspace that a mount or a mask hid from the session.
    covered: Vec<PathBuf>,
    inode: u64,
    born: Option<Time>,
    /// The layer's root as it started out, to tell whether the session changed it.
    root: Attributes,
    root_modified: Time,
    markers: Markers,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub directory: PathBuf,
    pub origin: Origin,
}

/// Makes `upper` and `work` in `layer`. The root of an overlay shows the attributes of `upper`,
/// so that takes those of `lower`.
pub(crate) fn make_directories(layer: &Path, lower: &Path) -> io::Result<()> {
    for name in [UPPER, WORK] {
        fs::DirBuilder::new().mode(0o700).create(layer.join(name))?;
    }
    let lower = fs::File::open(lower)?;
    let (meta, mut upper) = (meta::stat(&lower, "")?, Directory::open(&layer.join(UPPER), Need::Write)?);
    let mut attributes = Attributes::read(&lower, &meta)?;
    attributes.xattrs.retain(|(name, _)| !meta::is_privileged_xattr(name));
    if upper.set_attributes(&attributes).is_err() {
        // Without root, the layer cannot be given to another owner.
        let own = upper.meta()?;
        upper.set_attributes(&Attributes { uid: own.uid, gid: own.gid, xattrs: Vec::new(), ..attributes })?;
    }
    meta::set_times(&upper, &meta)
}

impl Layer {
    pub fn create(directory: PathBuf, workspace: &Path, covered: Vec<PathBuf>) -> io::Result<Self> {
        let make = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            make_directories(&directory, workspace)?;
            let upper = Directory::open(&directory.join(UPPER), Need::Read)?;
            let (lower, root) = (meta::stat(rustix::fs::CWD, workspace)?, upper.meta()?);
            let origin = Origin {
                workspace: workspace.into(),
                covered,
                inode: lower.inode,
                born: lower.born,
                root: Attributes::read(&upper, &root)?,
                root_modified: root.modified,
                markers: if may_mount() { Markers::Trusted } else { Markers::User },
            };
            fs::write(directory.join(ORIGIN), serde_json::to_vec(&origin)?).map(|()| origin)
        };
        let origin = make().step(format_args!("make a layer over {workspace:?}"))?;
        Ok(Self { directory, origin })
    }

    pub fn open(directory: PathBuf) -> io::Result<Self> {
        let origin = serde_json::from_slice(&fs::read(directory.join(ORIGIN))?)?;
        Ok(Self { directory, origin })
    }

    /// An empty layer over the same workspace, in a directory beside this one.
    pub fn successor(&self) -> io::Result<Self> {
        let directory = self.directory.with_extension("next");
        remove_tree(&directory)?;
        Self::create(directory, &self.origin.workspace, self.origin.covered.clone())
    }

    /// Moves this layer into the directory of `old`, in one step, and removes that one.
    pub fn succeed(self, old: &Self) -> io::Result<Self> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        renameat_with(CWD, &self.directory, CWD, &old.directory, RenameFlags::EXCHANGE)
            .step("replace the layer")?;
        if let Err(error) = remove_tree(&self.directory) {
            tracing::warn!(%error, "a replaced layer stays until its session is removed");
        }
        Ok(Self { directory: old.directory.clone(), origin: self.origin })
    }

    /// The disk space that the layer's files take.
    pub fn usage(&self) -> u64 {
        tree::usage(&self.directory.join(UPPER))
    }

    fn open_upper(&self) -> io::Result<Directory> {
        Directory::open(&self.directory.join(UPPER), Need::Read).step("open the layer")
    }

    fn open_workspace(&self, need: Need) -> Result<Directory, LayerError> {
        let path = &self.origin.workspace;
        let refuse = |cause| {
            Err(LayerError::Refused(format!("the workspace {path:?} {cause} since the session began")))
        };
        match Directory::open(path, need).and_then(|directory| Ok((directory.meta()?, directory))) {
            Ok((meta, directory)) if (meta.inode, meta.born) == (self.origin.inode, self.origin.born) => {
                Ok(directory)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => refuse("has been removed"),
            Ok(_) => refuse("has been replaced"),
            Err(error) => Ok(Err(error).step(format_args!("open {path:?}"))?),
        }
    }
}
