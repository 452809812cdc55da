//! Tells the workspace's entries that a session deleted from those that it never saw.
//!
//! A whiteout or an opaque directory hides all that the workspace has at its path, and the overlay does
//! not record what that was. So a commit deletes only the entries that have not changed since they were
//! hidden. Where the timestamps leave a doubt, the entry stays.

use std::path::Path;

use execd_sys::fs::{Meta, Time};

use super::history::History;
use crate::ledger::Ledger;

/// When the session's layers began to hide a part of the workspace. `Time::MIN` means that the session
/// saw none of what is there now, and `Time::MAX` that it saw all of it.
#[derive(Clone, Copy)]
pub struct HiddenAt(pub Time);

impl HiddenAt {
    /// Whether someone else created this entry, or `changed` it, after it was hidden. For a directory
    /// only a move counts as a change, since what it holds is judged entry by entry.
    pub fn changed_since_hidden(self, previous: &Ledger, path: &Path, meta: &Meta, changed: Time) -> bool {
        let is_unseen = self.0 == Time::MIN || meta.btime > Some(self.0) || changed > self.0;
        is_unseen && !previous.has_content(path)
    }

    /// Whether a directory stays even if it is emptied, because it may be new or has new attributes.
    pub fn keeps_directory(self, previous: &Ledger, path: &Path, meta: &Meta, history: &History) -> bool {
        let changed = if meta.btime.is_some() { history.changed_itself } else { history.changed };
        self.changed_since_hidden(previous, path, meta, changed)
    }
}
