//! The moves that a commit is made of. Each can be undone, knowing only the step and the files.
//!
//! Journals hold these in postcard encoding, so they are part of the state directory's format: add
//! variants at the end, and change no field.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::meta::{Attributes, Meta, Time, Times};

/// A place in the staging directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot(pub usize);

impl Slot {
    pub fn name(self) -> OsString {
        self.0.to_string().into()
    }

    /// For the replaced file, on a filesystem that cannot exchange two names.
    pub fn spare_name(self) -> OsString {
        format!("{}.old", self.0).into()
    }
}

/// What a rename leaves as it is, and an edit does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(u64, Time, u64, [u32; 3]);

impl From<&Meta> for Fingerprint {
    fn from(meta: &Meta) -> Self {
        Self(meta.inode, meta.modified, meta.size, [meta.mode, meta.uid, meta.gid])
    }
}

/// A plan passes over the workspace twice, depth first: to take things away, then to put them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Goes into this directory. If it existed, with the times that it had.
    Enter(OsString, Option<Times>),
    Leave(OsString),
    /// Moves anything but a directory into the stage.
    Take {
        name: OsString,
        slot: Slot,
        old: Fingerprint,
    },
    /// The same for a directory, if it is empty by now. If it is `reused`, a `PutDirectory` has the same slot.
    TakeDirectory {
        name: OsString,
        slot: Slot,
        reused: bool,
        attributes: Attributes,
        times: Times,
    },
    /// Trades a staged file for what is there. `new` is known once it is staged.
    Put {
        name: OsString,
        slot: Slot,
        old: Option<Fingerprint>,
        new: Option<Fingerprint>,
    },
    PutDirectory {
        name: OsString,
        slot: Slot,
    },
    /// Gives the current directory its attributes, in place of `old` if it existed.
    SetAttributes {
        old: Option<Attributes>,
        new: Attributes,
    },
    SetTimes(Times),
}
