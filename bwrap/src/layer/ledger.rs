//! What a layer held when it was last committed, so that the next commit applies only the rest.
//!
//! The file is the postcard encoding of `Ledger`, and is part of the state directory's format:
//! add variants at the end, and change no field.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::meta::{Attributes, Time};
use crate::Context;

const FILE_NAME: &str = "ledger";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stamp {
    Deleted,
    Leaf(LeafStamp),
    Directory(DirectoryStamp),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeafStamp {
    pub inode: u64,
    pub modified: Time,
    pub changed: Time,
    /// XXH3 of its content and attributes.
    pub digest: u128,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryStamp {
    pub identity: (u64, Option<Time>),
    pub attributes: Attributes,
    pub modified: Time,
    /// Whether it hides the workspace's directory, instead of adding to it.
    pub replaces: bool,
    /// Whether it hid any entry. Diff still marks it opaque once commit has removed them.
    pub hid_entries: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// By path from the workspace. The root's path is empty.
    stamps: BTreeMap<OsString, Stamp>,
    pub committed_at: Option<Time>,
    /// Whether processes were running then, and so may have had files mapped.
    pub had_writers: bool,
}

impl Ledger {
    pub fn load(layer: &Path) -> io::Result<Self> {
        match fs::read(layer.join(FILE_NAME)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => read
                .and_then(|bytes| postcard::from_bytes(&bytes).map_err(io::Error::other))
                .step("read the ledger"),
        }
    }

    pub fn save(&self, layer: &Path) -> io::Result<()> {
        let (path, draft) = (layer.join(FILE_NAME), layer.join(FILE_NAME).with_extension("new"));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&postcard::to_stdvec(self).map_err(io::Error::other)?)?;
            file.sync_data()?;
            fs::rename(&draft, path)
        };
        write().step("write the ledger")
    }

    pub fn get(&self, path: &Path) -> Option<&Stamp> {
        self.stamps.get(path.as_os_str())
    }

    pub fn directory(&self, path: &Path) -> Option<&DirectoryStamp> {
        match self.get(path) {
            Some(Stamp::Directory(stamp)) => Some(stamp),
            _ => None,
        }
    }

    pub fn leaf(&self, path: &Path) -> Option<&LeafStamp> {
        match self.get(path) {
            Some(Stamp::Leaf(stamp)) => Some(stamp),
            _ => None,
        }
    }

    /// Whether the layer already hid the workspace's `path` from the session at the last commit.
    pub fn was_hidden(&self, path: &Path) -> bool {
        self.get(path)
            .is_some_and(|stamp| !matches!(stamp, Stamp::Directory(directory) if !directory.replaces))
    }

    /// Whether the last commit left something of this session's at `path`.
    pub fn has_content(&self, path: &Path) -> bool {
        self.get(path).is_some_and(|stamp| *stamp != Stamp::Deleted)
    }

    pub fn insert(&mut self, path: &Path, stamp: Stamp) {
        self.stamps.insert(path.into(), stamp);
    }
}
