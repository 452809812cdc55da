//! A stored image, and the record from which a restart rebuilds it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

use super::files::Held;
use super::layer::{Blob, BlobFacts, Tree, TreeFacts};
use super::snapshot::{OwnRecord, Snapshot};
use crate::digest::Digest;
use crate::oci::Config;

/// Its layers stay on disk for as long as it exists, whether or not it still has a name.
pub struct Image {
    pub(super) record: Held,
    pub(super) digest: Option<Digest>,
    pub(super) config: Config,
    /// Bottom first.
    pub(super) layers: Vec<(Arc<Blob>, Arc<Tree>)>,
    pub(super) directories: Vec<PathBuf>,
    pub(super) snapshot: Option<Snapshot>,
}

impl Image {
    /// Stays the same across restarts. `Store::get` takes it.
    pub fn id(&self) -> &str {
        self.record.name()
    }

    /// That of its manifest. A snapshot that was made here has none.
    pub fn digest(&self) -> Option<&Digest> {
        self.digest.as_ref()
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The lower directories of an overlay that shows it: top first, and none twice.
    pub fn directories(&self) -> &[PathBuf] {
        &self.directories
    }

    /// The disk space that its unpacked layers take, whether or not other images share them.
    pub fn size_bytes(&self) -> u64 {
        let own = self.snapshot.as_ref().map_or(0, Snapshot::own_bytes);
        own + self.layers.iter().map(|(_, tree)| tree.directory.bytes()).sum::<u64>()
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Image({})", self.id())
    }
}

/// Puts `tree` on top of `directories`.
pub(super) fn stack(directories: &mut Vec<PathBuf>, tree: &Tree) {
    // An overlay refuses the same directory twice, and the upper of the two hides all that the lower has.
    directories.retain(|lower| lower != tree.path() && !tree.facts.unpacked.hides_lowers);
    directories.insert(0, tree.path().into());
}

/// The content of a file in `records/`.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// As it arrived, since its digest is the image's.
    pub manifest: Option<String>,
    pub config: String,
    pub layers: Vec<LayerRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<OwnRecord>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct LayerRecord {
    pub blob: Named<BlobFacts>,
    pub tree: Named<TreeFacts>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Named<T> {
    pub name: String,
    #[serde(flatten)]
    pub facts: T,
}

impl LayerRecord {
    pub fn of((blob, tree): &(Arc<Blob>, Arc<Tree>)) -> Self {
        Self {
            blob: Named { name: blob.file.name().into(), facts: blob.facts.clone() },
            tree: Named { name: tree.directory.name().into(), facts: tree.facts.clone() },
        }
    }
}

impl Record {
    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }
}
