//! Tells the workspace's entries that a session removed from those that it never saw.
//!
//! A directory that the session made or replaced hides the workspace's, but the overlay does not
//! record what it hid. File times stand in for that record. Where they leave a doubt, the entry stays.

use std::path::Path;

use super::history::History;
use crate::ledger::Ledger;
use crate::meta::{Meta, Time};

/// When a part of the workspace went out of the session's sight.
#[derive(Clone, Copy)]
pub struct SeenUntil(pub Time);

impl SeenUntil {
    /// Whether someone else made this entry after that, or `changed` it. For a directory only a move
    /// counts as a change, since what it holds is judged entry by entry.
    pub fn missed(self, previous: &Ledger, path: &Path, meta: &Meta, changed: Time) -> bool {
        let is_unseen = self.0 == Time::ALWAYS || meta.born > Some(self.0) || changed > self.0;
        is_unseen && !previous.has_content(path)
    }

    /// Whether a directory stays even if it is emptied, because it may be new or has new attributes.
    pub fn keeps_directory(self, previous: &Ledger, path: &Path, meta: &Meta, history: &History) -> bool {
        let changed = if meta.born.is_some() { history.changed_itself } else { history.changed };
        self.missed(previous, path, meta, changed)
    }
}
