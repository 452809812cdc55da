//! The list of changes.

use std::path::PathBuf;

use crate::compare::{ChangeKind, Comparison, MAX_CHANGES};
use crate::entry_kind::EntryKind;
use crate::error::{LayerError, NameBudget};

#[derive(Debug)]
pub struct Change {
    pub path: PathBuf,
    pub change: ChangeKind,
    /// For a deletion, these two describe what was deleted.
    pub kind: EntryKind,
    /// Zero for a directory.
    pub size: u64,
}

impl Comparison {
    /// Sorted by path.
    pub fn changes(&self) -> Result<Vec<Change>, LayerError> {
        let mut changes = Vec::new();
        let mut names = NameBudget::default();
        self.for_each(|difference| {
            let Some((change, side)) = self.listed(&difference) else { return Ok(()) };
            let path = self.name(difference.path);
            names.spend(path, "".as_ref())?;
            let size = if side.meta.is_dir() { 0 } else { side.meta.size };
            changes.push(Change { path: path.into(), change, kind: side.meta.into(), size });
            if changes.len() > MAX_CHANGES { Err(LayerError::TooMany { limit: MAX_CHANGES }) } else { Ok(()) }
        })?;
        changes.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        Ok(changes)
    }
}
