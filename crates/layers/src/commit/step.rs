//! The moves that a commit is made of. Each can be undone, knowing only the step and the files.
//!
//! Journals hold these in postcard encoding, so they are part of the state directory's format: add
//! variants at the end, and change no field.

use std::ffi::OsString;

use execd_sys::fs::Times;
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::fingerprint::Fingerprint;

/// A numbered name in the staging directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageSlot(pub usize);

impl StageSlot {
    pub fn name(self) -> OsString {
        self.0.to_string().into()
    }

    /// For the replaced file, on a filesystem that cannot exchange two names.
    pub fn spare_name(self) -> OsString {
        format!("{}.old", self.0).into()
    }
}

/// A plan passes over the workspace twice, depth first: to take things away, then to put them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Goes into this directory. If it existed, with the times that it had.
    Enter(OsString, Option<Times>),
    Leave(OsString),
    /// Moves anything but a directory into the staging directory.
    Take {
        name: OsString,
        slot: StageSlot,
        old: Fingerprint,
    },
    /// The same for a directory, if it is empty by now. If it is `reused`, a `PutDirectory` has the same
    /// slot.
    TakeDirectory {
        name: OsString,
        slot: StageSlot,
        reused: bool,
        attributes: Attributes,
        times: Times,
    },
    /// Exchanges a staged file with what is there. `new` is known once it is staged.
    Put {
        name: OsString,
        slot: StageSlot,
        old: Option<Fingerprint>,
        new: Option<Fingerprint>,
    },
    PutDirectory {
        name: OsString,
        slot: StageSlot,
    },
    /// Gives the current directory its attributes, in place of `old` if it existed.
    SetAttributes {
        old: Option<Attributes>,
        new: Attributes,
    },
    SetTimes(Times),
}
