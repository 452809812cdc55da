//! Compares what a session sees with its workspace or a checkpoint, path by path, within the filters.
//! The list of changes, the patch, a filtered archive and a filtered commit all come from this.

mod removal;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fs::Meta;
use serde::Serialize;

use self::removal::Removed;
use crate::blob::Blob;
use crate::copy::same_content;
use crate::directory::Directory;
use crate::error::{LayerError, NameBudget};
use crate::filter::{CheckedFilters, Filters, Selector, Staging};
use crate::frame::Leaf;
use crate::git_index;
use crate::layer::Layer;
use crate::walk::{Visit, Walk};

pub const MAX_CHANGES: usize = 2_000_000;
const MAX_NAMED_REPOSITORIES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

/// The entry at a path in the earlier state, or in the session.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub parent: &'a Directory,
    pub name: &'a OsStr,
    pub meta: &'a Meta,
}

/// The old entry and the new, of which at least one exists. One that the filters leave out counts as absent.
pub struct Difference<'a> {
    /// From the overlay's root.
    pub path: &'a Path,
    pub old: Option<Side<'a>>,
    pub new: Option<Side<'a>>,
    /// Whether the session's is an empty directory, in place of something else or nothing.
    pub is_empty_directory: bool,
    pub staging: &'a Staging,
}

/// What a comparison met beside the differences.
#[derive(Default)]
pub struct Findings {
    /// The submodules and other repositories that `git` left out, from the overlay's root.
    pub repositories: Vec<PathBuf>,
    /// Whether the filters reach a directory that the session has removed, replaced or renamed.
    pub has_displaced_directory: bool,
    /// The layer's selected files that equal the workspace's. Only a comparison for a commit lists them.
    pub unchanged: Vec<PathBuf>,
}

/// A layer, with filters that have been checked against it.
pub struct Comparison {
    pub(crate) layer: Layer,
    pub(crate) protected: Vec<PathBuf>,
    pub(crate) checked: CheckedFilters,
    pub(crate) is_for_commit: bool,
}

impl Layer {
    /// `protected` are paths in the workspace whose content must stay unread.
    pub fn comparison(&self, protected: Vec<PathBuf>, filters: Filters) -> Result<Comparison, LayerError> {
        let checked = CheckedFilters::new(self, filters)?;
        Ok(Comparison { layer: self.clone(), protected, checked, is_for_commit: false })
    }
}

impl Comparison {
    pub(crate) fn filters(&self) -> &Filters {
        &self.checked.filters
    }

    /// The name by which a reply gives a path from the overlay's root.
    pub(crate) fn name<'p>(&self, path: &'p Path) -> &'p Path {
        relative_name(path, &self.filters().directory)
    }

    /// How the list of changes gives a difference. Git knows no directories, so with `git` it has none.
    pub(crate) fn listed<'d>(&self, difference: &Difference<'d>) -> Option<(ChangeKind, Side<'d>)> {
        let is_listed = |side: &Side| !(self.filters().git && side.meta.is_dir());
        match (difference.old.filter(is_listed), difference.new.filter(is_listed)) {
            (None, Some(new)) => Some((ChangeKind::Added, new)),
            (Some(_), Some(new)) => Some((ChangeKind::Modified, new)),
            (Some(old), None) => Some((ChangeKind::Deleted, old)),
            (None, None) => None,
        }
    }

    /// Reports each selected path whose kind, content, mode or owner differs. What a directory held comes
    /// before whatever has replaced it.
    pub(crate) fn for_each(
        &self,
        report: impl FnMut(Difference) -> Result<(), LayerError>,
    ) -> Result<Findings, LayerError> {
        self.for_each_among(None, report)
    }

    /// The same, but it looks only at those of the layers' entries that are among `paths`.
    pub(crate) fn for_each_among(
        &self,
        paths: Option<&HashSet<PathBuf>>,
        mut report: impl FnMut(Difference) -> Result<(), LayerError>,
    ) -> Result<Findings, LayerError> {
        let filters = self.filters();
        let mut walk =
            Walk::since(&self.layer, &self.protected, filters.since.as_deref().unwrap_or_default())?;
        let mut comparer = Comparer {
            layer: &self.layer,
            filters,
            paths,
            selector: self.checked.selector()?,
            report: &mut report,
            findings: Findings::default(),
            unchanged_names: self.is_for_commit.then(NameBudget::default),
        };
        // A directory that was not entered is not listed, so its `Leave` comes next.
        let mut is_entered = true;
        while let Some(visit) = walk.next()? {
            filters.check_not_cancelled()?;
            match visit {
                Visit::Enter => is_entered = comparer.directory(&mut walk)?,
                Visit::Deleted(name, _) => comparer.removal(&walk, &name, Removed::WithItsName).map(drop)?,
                Visit::Leaf(leaf) => comparer.leaf(&walk, &leaf)?,
                Visit::Leave if is_entered => comparer.selector.leave(walk.path()),
                Visit::Leave => is_entered = true,
            }
        }
        Ok(comparer.findings)
    }
}

/// `path` from `directory`, which is `.` for that itself.
pub fn relative_name<'p>(path: &'p Path, directory: &Path) -> &'p Path {
    let name = path.strip_prefix(directory).unwrap_or(path);
    if name.as_os_str().is_empty() { Path::new(".") } else { name }
}

struct Comparer<'a> {
    layer: &'a Layer,
    filters: &'a Filters,
    paths: Option<&'a HashSet<PathBuf>>,
    selector: Selector<'a>,
    report: &'a mut dyn FnMut(Difference) -> Result<(), LayerError>,
    findings: Findings,
    /// Present if `findings` lists the unchanged files.
    unchanged_names: Option<NameBudget>,
}

impl Comparer<'_> {
    fn report_removal(&mut self, path: &Path, old: Side) -> Result<(), LayerError> {
        let staging = &self.selector.staging(path);
        (self.report)(Difference { path, old: Some(old), new: None, is_empty_directory: false, staging })
    }

    fn note_repository(&mut self, path: &Path) {
        if self.findings.repositories.len() < MAX_NAMED_REPOSITORIES {
            self.findings.repositories.push(path.into());
        }
    }

    /// Returns whether it has entered the walk's directory.
    fn directory(&mut self, walk: &mut Walk) -> Result<bool, LayerError> {
        let path = &walk.path().to_owned();
        let name = &walk.frame().name.clone();
        let existing = match (walk.frame().base.dirs.first(), walk.parent()) {
            (Some(dir), _) => Some((dir.clone(), dir.directory.meta()?)),
            (None, Some(parent)) => parent.base.entry(name)?.map(|(dir, meta)| (dir.clone(), meta)),
            (None, None) => None,
        };
        let old = existing.as_ref().map(|(dir, meta)| Side { parent: &dir.directory, name, meta });
        let old = old.filter(|old| self.selector.selects(path, old.meta).old);
        let is_selected = self.selector.selects(path, &walk.frame().meta).new;
        let is_reported = is_selected && !self.filters.git && path.starts_with(&self.filters.directory);
        if let Some(replaced) = old.filter(|old| !is_reported && !old.meta.is_dir()) {
            self.report_removal(path, replaced)?;
        }
        if !is_selected {
            return Ok(false);
        }
        if !self.selector.enter(path, &walk.merged())? {
            self.note_repository(path);
            return Ok(false);
        }
        walk.list()?;
        let frame = walk.frame();
        self.findings.has_displaced_directory |=
            frame.moved_from.is_some() || frame.hidden_since.is_some() && frame.base.exists();

        // Without root, a layer's root cannot take the workspace's owner.
        let start = &self.layer.origin.root;
        let is_root_as_it_began = walk.is_at_root()
            && self.filters.since.as_ref().is_none_or(Vec::is_empty)
            && (frame.meta.mode, frame.meta.uid, frame.meta.gid) == (start.mode, start.uid, start.gid);
        let is_same = old.is_some_and(|old| old.meta.is_dir() && old.meta.has_mode_and_owner_of(&frame.meta));
        if is_reported && !is_root_as_it_began && !is_same {
            let holder = walk.parent().unwrap_or(frame);
            (self.report)(Difference {
                path,
                old,
                new: Some(Side { parent: &holder.dirs[0].directory, name, meta: &frame.meta }),
                is_empty_directory: !frame.base.exists() && frame.is_empty(),
                staging: &Staging::default(),
            })?;
        }
        for name in frame.hidden_names()? {
            self.removal(walk, &name, Removed::WithItsName)?;
        }
        if let Some(paths) = self.paths {
            walk.retain(|path| paths.contains(path));
        } else if !self.filters.is_empty() {
            walk.retain(|path| self.filters.check_not_cancelled().is_err() || self.selector.may_select(path));
        }
        Ok(true)
    }

    fn leaf(&mut self, walk: &Walk, leaf: &Leaf) -> Result<(), LayerError> {
        let frame = walk.frame();
        let name = &*leaf.name;
        let path = &walk.path().join(name);
        let is_selected = self.selector.selects(path, &leaf.meta).new;
        let existing = frame.base.entry(name)?;
        let existing = existing.as_ref().map(|(dir, meta)| Side { parent: &dir.directory, name, meta });
        let old = match existing {
            Some(old) if old.meta.is_dir() => {
                let how = if is_selected { Removed::ForSelectedLeaf } else { Removed::ForOtherLeaf };
                self.removal(walk, name, how)?.then_some(old)
            }
            old => old.filter(|old| self.selector.selects(path, old.meta).old),
        };
        if !is_selected {
            return old.filter(|old| !old.meta.is_dir()).map_or(Ok(()), |old| self.report_removal(path, old));
        }
        // A file that a running process replaces under us has changed.
        let has_content_of = |old: Side| {
            old.meta.is_same_file(&leaf.meta) || same_content(leaf, old.parent, old.meta).unwrap_or(false)
        };
        if git_index::is_refreshed(frame, path, leaf) {
            return Ok(());
        }
        if existing.is_some_and(|old| old.meta.has_mode_and_owner_of(&leaf.meta) && has_content_of(old)) {
            if let Some(names) = &mut self.unchanged_names {
                names.spend(walk.path(), name)?;
                self.findings.unchanged.push(path.clone());
            }
            return Ok(());
        }
        let new = Side { parent: &leaf.parent.directory, name, meta: &leaf.meta };
        let staging = &self.selector.staging(path);
        if let Some(old) =
            old.filter(|old| self.filters.git && staging.mode(old.meta) == staging.mode(new.meta))
            && (has_content_of(old) || has_same_blobs(staging, old, new).unwrap_or(false))
        {
            return Ok(());
        }
        (self.report)(Difference { path, old, new: Some(new), is_empty_directory: false, staging })
    }
}

/// Whether two files differ only in line endings that git would convert.
fn has_same_blobs(staging: &Staging, old: Side, new: Side) -> io::Result<bool> {
    Ok(staging.may_convert()
        && matches!(staging.blobs(Some(old), Some(new))?, [Blob::Small(old), Blob::Small(new)] if old == new))
}
