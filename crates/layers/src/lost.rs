//! What can be had of a session's changes from its layers alone, once their workspace is lost.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_sys::IoContext;

use crate::export::{Change, ChangeKind, EntryKind, MAX_CHANGES};
use crate::layer::{Layer, LayerError, NameBudget, Origin};
use crate::walk::{Visit, Walk};
use crate::workspace::LostWorkspace;

impl Layer {
    /// Why its workspace cannot be used, if it is lost.
    pub fn lost_workspace(&self) -> Option<LostWorkspace> {
        self.origin.workspace_id().lost_at(&self.origin.workspace)
    }

    /// The same layers over nothing, for an export. Whatever is at the workspace's path stays unread.
    pub fn without_workspace(&self) -> Self {
        Self { origin: Arc::new(Origin { is_lost: true, ..Origin::clone(&self.origin) }), ..self.clone() }
    }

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
                    let oldest = &frame.sources.last().expect("a frame has a source").directory;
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

    /// The regular file that the layers hold at a path relative to the workspace. It follows no symlink.
    pub fn open_own_file(&self, path: &Path) -> Result<Option<File>, LayerError> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        let mut walk = Walk::new(&self.without_workspace(), &[])?;
        for name in parent {
            if !walk.enter_named(name)? {
                return Ok(None);
            }
        }
        match walk.frame().newest(name)? {
            Some((holder, meta)) if meta.kind.is_file() => {
                Ok(Some(holder.open_file(name).context(format_args!("open {path:?}"))?.0))
            }
            _ => Ok(None),
        }
    }
}
