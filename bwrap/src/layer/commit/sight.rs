//! Tells the workspace's entries that a session removed from those that it never saw.
//!
//! A directory that the session made or replaced hides the workspace's, but the overlay does not
//! record what it hid. File times stand in for that record. Where they leave a doubt, the entry stays.

use std::path::Path;

use crate::layer::ledger::Ledger;
use crate::layer::meta::{Meta, Time};

/// What the session can have seen of a part of the workspace.
#[derive(Clone, Copy)]
pub struct Sight {
    /// When it went out of sight.
    pub until: Time,
    /// When this commit began. Later changes are its own.
    pub now: Time,
}

impl Sight {
    /// Whether someone else made, moved or changed this entry out of the session's sight.
    pub fn missed(&self, previous: &Ledger, path: &Path, meta: &Meta) -> bool {
        let is_unseen = |time: Time| self.until < time && time < self.now;
        let is_new = meta.born.unwrap_or(meta.changed) > self.until;
        !previous.has_content(path)
            && (is_new || is_unseen(meta.changed) && !meta.only_gained_or_lost_entries())
    }
}
