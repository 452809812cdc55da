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

use super::meta::{Attributes, Meta, Time};
use crate::Context;

const FILE_NAME: &str = "ledger";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stamp {
    Deleted,
    Leaf { inode: u64, size: u64, modified: Time, changed: Time },
    Directory(DirectoryStamp),
}

impl Stamp {
    pub fn leaf(meta: &Meta) -> Self {
        Self::Leaf { inode: meta.inode, size: meta.size, modified: meta.modified, changed: meta.changed }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryStamp {
    pub identity: (u64, Option<Time>),
    pub attributes: Attributes,
    pub modified: Time,
    /// Set if the directory replaces the workspace's: since when the session has not seen that one.
    pub hidden_since: Option<Time>,
    /// Whether it hid any entry. Diff still marks it opaque once commit has removed them.
    pub hid_entries: bool,
}

/// Stamps by path from the workspace. The root's path is empty.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger(BTreeMap<OsString, Stamp>);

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
        self.0.get(path.as_os_str())
    }

    pub fn directory(&self, path: &Path) -> Option<&DirectoryStamp> {
        match self.get(path) {
            Some(Stamp::Directory(stamp)) => Some(stamp),
            _ => None,
        }
    }

    /// Whether the last commit left something of this session's at `path`.
    pub fn has_content(&self, path: &Path) -> bool {
        self.get(path).is_some_and(|stamp| *stamp != Stamp::Deleted)
    }

    pub fn insert(&mut self, path: &Path, stamp: Stamp) {
        self.0.insert(path.into(), stamp);
    }
}
