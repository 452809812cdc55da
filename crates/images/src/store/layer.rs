//! A stored layer: its blob as it arrived, and the tree that was unpacked from it.
//!
//! The blob is flushed before an image is acknowledged. The tree is flushed later, and is unpacked again if
//! the host goes down before that.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use execd_sys::IoContext;
use serde::{Deserialize, Serialize};

use super::files::Held;
use crate::compression::Compression;
use crate::digest::Digest;
use crate::oci::Descriptor;
use crate::unpack::Unpacked;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct BlobFacts {
    pub digest: Digest,
    pub size: u64,
    pub compression: Compression,
    /// The digest of the tar in it.
    pub diff_id: Digest,
}

/// A layer's tar, compressed or not.
pub struct Blob {
    pub(super) file: Held,
    pub(super) facts: BlobFacts,
}

impl Blob {
    pub fn digest(&self) -> &Digest {
        &self.facts.digest
    }

    pub fn size(&self) -> u64 {
        self.facts.size
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(self.file.path()).context(format_args!("read the layer {}", self.digest()))
    }

    pub(crate) fn descriptor(&self) -> Descriptor {
        Descriptor::new(self.facts.compression.media_type(), self.digest().clone(), self.size())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TreeFacts {
    /// The layer's diff id or, if it was unpacked over the layers under it, the chain id of them all.
    pub key: Digest,
    pub bytes: u64,
    #[serde(flatten)]
    pub unpacked: Unpacked,
}

/// A layer's files, in overlay format.
pub(super) struct Tree {
    pub directory: Held,
    pub facts: TreeFacts,
}

impl Tree {
    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// A verified layer. It stays in the store for as long as this, or an image made from it, exists.
#[derive(Clone)]
pub struct Layer {
    pub(super) blob: Arc<Blob>,
    /// Absent if it must be unpacked over the layers under it.
    pub(super) tree: Option<Arc<Tree>>,
}

impl Layer {
    pub fn blob(&self) -> &Arc<Blob> {
        &self.blob
    }
}
