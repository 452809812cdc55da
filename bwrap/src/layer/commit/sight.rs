//! Tells the workspace's entries that a session removed from those that it never saw.
//!
//! A directory that the session made or replaced hides the workspace's, but the overlay does not
//! record what it hid. File times stand in for that record. Where they leave a doubt, the entry stays.

use std::path::Path;

use crate::layer::ledger::Ledger;
use crate::layer::meta::{Meta, Time};

/// When a part of the workspace went out of the session's sight.
#[derive(Clone, Copy)]
pub struct SeenUntil(pub Time);

impl SeenUntil {
    /// Whether someone else made, moved or changed this entry after that.
    pub fn missed(self, previous: &Ledger, path: &Path, meta: &Meta) -> bool {
        let is_new = meta.born.unwrap_or(previous.last_change(meta)) > self.0;
        !previous.has_content(path) && (is_new || previous.last_own_change(meta) > self.0)
    }
}
