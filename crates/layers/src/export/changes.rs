//! Compares what a session sees with its workspace, path by path.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::Meta;
use serde::Serialize;

use crate::copy::same_content;
use crate::directory::Directory;
use crate::entry_kind::EntryKind;
use crate::error::{LayerError, NameBudget};
use crate::git_index;
use crate::layer::Layer;
use crate::walk::{MAX_DEPTH, Visit, Walk};

pub(super) const MAX_CHANGES: usize = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Debug)]
pub struct Change {
    pub path: PathBuf,
    pub change: ChangeKind,
    /// For a deletion, these two describe what was deleted.
    pub kind: EntryKind,
    /// Zero for a directory.
    pub size: u64,
}

/// The workspace's entry at a path, or the session's.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub parent: &'a Directory,
    pub name: &'a OsStr,
    pub meta: &'a Meta,
}

/// The workspace's entry and the session's, of which at least one exists.
pub struct Difference<'a> {
    pub path: &'a Path,
    pub old: Option<Side<'a>>,
    pub new: Option<Side<'a>>,
    /// Whether the session's is an empty directory, in place of something else or nothing.
    pub is_empty_directory: bool,
}

impl Layer {
    /// Sorted by path.
    pub fn changes(&self, protected: &[PathBuf]) -> Result<Vec<Change>, LayerError> {
        let mut changes = Vec::new();
        let mut names = NameBudget::default();
        self.compare(protected, |Difference { path, old, new, .. }| {
            let (change, Side { meta, .. }) = match (old, new) {
                (None, Some(new)) => (ChangeKind::Added, new),
                (Some(_), Some(new)) => (ChangeKind::Modified, new),
                (Some(old), None) => (ChangeKind::Deleted, old),
                (None, None) => return Ok(()),
            };
            names.spend(path, "".as_ref())?;
            let size = if meta.is_dir() { 0 } else { meta.size };
            changes.push(Change { path: path.into(), change, kind: meta.into(), size });
            if changes.len() > MAX_CHANGES { Err(LayerError::TooMany { limit: MAX_CHANGES }) } else { Ok(()) }
        })?;
        changes.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        Ok(changes)
    }

    /// Reports each path whose kind, content, mode or owner differs. What a directory held comes
    /// before whatever has replaced it.
    pub(super) fn compare(
        &self,
        protected: &[PathBuf],
        mut report: impl FnMut(Difference) -> Result<(), LayerError>,
    ) -> Result<(), LayerError> {
        let mut walk = Walk::since(self, protected, &[])?;
        while let Some(visit) = walk.next()? {
            if let Visit::Enter = visit {
                walk.list()?;
            }
            let frame = walk.frame();
            match visit {
                Visit::Enter => {
                    enter(&walk, self, &mut report)?;
                    for name in frame.hidden_names()? {
                        report_gone(&walk, &name, true, &mut report)?;
                    }
                }
                Visit::Deleted(name, _) => report_gone(&walk, &name, true, &mut report)?,
                Visit::Leaf(leaf) => {
                    let path = walk.path().join(&leaf.name);
                    let name = &*leaf.name;
                    let existing = frame.base.entry(name)?;
                    let old = existing.as_ref().map(|(parent, meta)| Side {
                        parent: &parent.directory,
                        name,
                        meta,
                    });
                    if git_index::is_refreshed(frame, &path, &leaf) {
                        continue;
                    }
                    if let Some(Side { parent, meta, .. }) = old {
                        // A file that a running process replaces under us has changed.
                        if meta.has_mode_and_owner_of(&leaf.meta)
                            && same_content(&leaf, parent, meta).unwrap_or(false)
                        {
                            continue;
                        }
                        report_gone(&walk, name, false, &mut report)?;
                    }
                    let new = Some(Side { parent: &leaf.parent.directory, name, meta: &leaf.meta });
                    report(Difference { path: &path, old, new, is_empty_directory: false })?;
                }
                Visit::Leave => {}
            }
        }
        Ok(())
    }
}

fn enter(
    walk: &Walk,
    layer: &Layer,
    report: &mut impl FnMut(Difference) -> Result<(), LayerError>,
) -> Result<(), LayerError> {
    let frame = walk.frame();
    let holder = walk.parent().unwrap_or(walk.frame());
    let existing = match frame.base.dirs.first() {
        Some(dir) => Some((dir, dir.directory.meta()?)),
        None => holder.base.entry(&frame.name)?,
    };
    // Without root, a layer's root cannot take the workspace's owner.
    let start = &layer.origin.root;
    let is_as_it_began =
        (frame.meta.mode, frame.meta.uid, frame.meta.gid) == (start.mode, start.uid, start.gid);
    if walk.is_at_root() && is_as_it_began
        || existing.as_ref().is_some_and(|(_, old)| old.is_dir() && old.has_mode_and_owner_of(&frame.meta))
    {
        return Ok(());
    }
    let name = &*frame.name;
    report(Difference {
        path: if walk.is_at_root() { Path::new(".") } else { walk.path() },
        old: existing.as_ref().map(|(parent, meta)| Side { parent: &parent.directory, name, meta }),
        new: Some(Side { parent: &holder.dirs[0].directory, name, meta: &frame.meta }),
        is_empty_directory: !frame.base.exists() && frame.is_empty(),
    })
}

/// Reports all below an entry of the workspace as deleted, and with `itself` the entry too.
fn report_gone(
    walk: &Walk,
    name: &OsStr,
    itself: bool,
    report: &mut impl FnMut(Difference) -> Result<(), LayerError>,
) -> Result<(), LayerError> {
    let mut path = walk.path().to_owned();
    let mut open = vec![(walk.frame().base.clone(), vec![name.to_owned()], false)];
    loop {
        let depth = open.len();
        let Some((directory, names, is_entered)) = open.last_mut() else { return Ok(()) };
        let Some(name) = names.last() else {
            open.pop();
            continue;
        };
        let entry = directory.entry(name).context(format_args!("compare {path:?}"))?;
        if !*is_entered {
            path.push(name);
        }
        if let Some((parent, meta)) = entry.filter(|(_, meta)| !meta.is_mount_point)
            && !walk.protected().contains(&path)
        {
            if meta.is_dir() && !*is_entered && depth < MAX_DEPTH {
                *is_entered = true;
                let child = directory.child(name)?;
                let names = child.names()?;
                open.push((child, names, false));
                continue;
            }
            if itself || depth > 1 {
                let old = Some(Side { parent: &parent.directory, name, meta: &meta });
                report(Difference { path: &path, old, new: None, is_empty_directory: false })?;
            }
        }
        *is_entered = false;
        names.pop();
        path.pop();
    }
}
