//! Lists a session's changes from its layers alone, for when the workspace to compare them with is lost.

use std::path::PathBuf;

use super::changes::Change;
use crate::compare::{ChangeKind, MAX_CHANGES};
use crate::entry_kind::EntryKind;
use crate::error::{LayerError, NameBudget};
use crate::layer::Layer;
use crate::walk::{Visit, Walk};

impl Layer {
    /// The changes as the overlay recorded them, sorted by path. A whiteout does not say what it
    /// deleted, so each counts as an empty file.
    pub fn recorded_changes(&self, protected: &[PathBuf]) -> Result<Vec<Change>, LayerError> {
        let mut walk = Walk::new(&self.without_workspace(), protected)?;
        let markers = self.origin.markers;
        let mut names = NameBudget::default();
        let mut changes = Vec::new();
        while let Some(visit) = walk.next()? {
            let frame = walk.frame();
            let (path, change, kind, size) = match visit {
                Visit::Enter => {
                    let oldest = &frame.dirs.last().expect("a frame has a directory").directory;
                    if walk.is_at_root() || frame.hidden_since.is_none() && markers.is_copy(&**oldest)? {
                        continue;
                    }
                    (walk.path().to_owned(), ChangeKind::Added, EntryKind::Directory, 0)
                }
                Visit::Leaf(leaf) => {
                    let is_copy = frame.hidden_since.is_none() && frame.began_as_copy(&leaf.name, markers)?;
                    let change = if is_copy { ChangeKind::Modified } else { ChangeKind::Added };
                    (walk.path().join(&leaf.name), change, (&leaf.meta).into(), leaf.meta.size)
                }
                Visit::Deleted(name, ..) => (walk.path().join(name), ChangeKind::Deleted, EntryKind::File, 0),
                Visit::Leave => continue,
            };
            names.spend(&path, "".as_ref())?;
            changes.push(Change { path, change, kind, size });
            if changes.len() > MAX_CHANGES {
                return Err(LayerError::TooMany { limit: MAX_CHANGES });
            }
        }
        changes.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        Ok(changes)
    }
}
