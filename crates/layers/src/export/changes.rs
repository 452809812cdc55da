//! Compares what a session sees with its workspace, path by path.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use rustix::fs::FileType;
use serde::Serialize;

use crate::commit;
use crate::copy::same_content;
use crate::directory::{Directory, Need};
use crate::layer::{Layer, LayerError, NameBudget};
use crate::meta::Meta;
use crate::tree::{self, Found, Order};
use crate::walk::{Visit, Walk};

pub const MAX_CHANGES: usize = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    Device,
}

impl From<&Meta> for EntryKind {
    fn from(meta: &Meta) -> Self {
        match meta.kind {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Symlink,
            FileType::Fifo => Self::Fifo,
            FileType::Socket => Self::Socket,
            _ => Self::Device,
        }
    }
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

/// One of the two things at a path.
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
    pub is_hollow: bool,
}

impl Layer {
    /// Sorted by path.
    pub fn changes(&self, protected: &[PathBuf]) -> Result<Vec<Change>, LayerError> {
        let (mut changes, mut names) = (Vec::new(), NameBudget::default());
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
        let mut walk = Walk::new(self, protected)?;
        while let Some(visit) = walk.next()? {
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
                    let (path, name, existing) =
                        (walk.path().join(&leaf.name), &*leaf.name, frame.existing(&leaf.name)?);
                    let old = frame.target.as_deref().zip(existing.as_ref()).map(|(parent, meta)| Side {
                        parent,
                        name,
                        meta,
                    });
                    if commit::is_refreshed(frame, &path, &leaf) {
                        continue;
                    }
                    if let Some(Side { parent, meta, .. }) = old {
                        // A file that a running process replaces under us has changed.
                        if meta.has_access_of(&leaf.meta)
                            && same_content(&leaf, parent, meta).unwrap_or(false)
                        {
                            continue;
                        }
                        report_gone(&walk, name, false, &mut report)?;
                    }
                    let new = Some(Side { parent: &leaf.source.directory, name, meta: &leaf.meta });
                    report(Difference { path: &path, old, new, is_hollow: false })?;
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
    let (frame, holder) = (walk.frame(), walk.parent().unwrap_or(walk.frame()));
    let existing = match &frame.target {
        Some(target) => Some(target.meta()?),
        None => holder.existing(&frame.name)?,
    };
    // Without root, a layer's root cannot take the workspace's owner.
    let start = &layer.origin.root;
    let is_as_it_began =
        (frame.meta.mode, frame.meta.uid, frame.meta.gid) == (start.mode, start.uid, start.gid);
    if walk.is_at_root() && is_as_it_began
        || existing.as_ref().is_some_and(|old| old.is_dir() && old.has_access_of(&frame.meta))
    {
        return Ok(());
    }
    let name = &*frame.name;
    report(Difference {
        path: if walk.is_at_root() { Path::new(".") } else { walk.path() },
        old: holder.target.as_deref().zip(existing.as_ref()).map(|(parent, meta)| Side {
            parent,
            name,
            meta,
        }),
        new: Some(Side { parent: &holder.sources[0].directory, name, meta: &frame.meta }),
        is_hollow: frame.target.is_none() && frame.is_empty(),
    })
}

/// Reports all below an entry of the workspace as deleted, and with `itself` the entry too.
fn report_gone(
    walk: &Walk,
    name: &OsStr,
    itself: bool,
    report: &mut impl FnMut(Difference) -> Result<(), LayerError>,
) -> Result<(), LayerError> {
    let Some(target) = &walk.frame().target else { return Ok(()) };
    let gone =
        tree::descend(target, name, Need::Read, |moment, Found { parent, name: own_name, path, meta }| {
            let is_listed = itself || path != name;
            let path = walk.path().join(path);
            if moment == Order::Post && is_listed {
                report(Difference {
                    path: &path,
                    old: Some(Side { parent, name: own_name, meta }),
                    new: None,
                    is_hollow: false,
                })?;
            }
            Ok(!walk.protected().contains(&path))
        });
    match gone {
        Err(LayerError::Io(error)) => {
            Ok(io::Result::Err(error).context(format_args!("compare {:?}", walk.path().join(name)))?)
        }
        outcome => outcome,
    }
}
