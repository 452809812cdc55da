//! The filters of changes, diff and commit. `compare` asks a [`Selector`] about each entry before it reads
//! it, so a directory that is left out is never listed.
//!
//! | Module | Job |
//! |---|---|
//! | `patterns` | Gitignore syntax, for `exclude` and for git's own files |
//! | `repository` | Finds the repository, and reads its index and settings |
//! | `git` | Decides what `git add -A` would stage |
//! | `staging` | A file's mode and line endings as git would store them |

mod git;
mod patterns;
mod repository;
mod session_files;
mod staging;
mod tracked;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_sys::fs::Meta;

use self::git::GitRules;
use self::patterns::Case;
pub use self::patterns::Patterns;
use self::repository::Repository;
use self::session_files::{SessionFiles, State};
pub use self::staging::{Staging, git_mode};
use crate::error::LayerError;
use crate::layer::Layer;
use crate::ledger::Ledger;
use crate::merged::MergedDir;
use crate::store::LowerLayer;

const GIT_DIRECTORY: &str = ".git";

/// What a list of changes, a diff or a commit is limited to. The default leaves nothing out.
#[derive(Clone, Default)]
pub struct Filters {
    /// The lower layers of the state to compare with, newest first.
    pub since: Option<Vec<Arc<LowerLayer>>>,
    /// Relative to the overlay's root. Names and `exclude` are relative to this.
    pub directory: PathBuf,
    pub exclude: Patterns,
    /// Only what `git add -A` would stage.
    pub git: bool,
    /// The session's overlays, since a repository's own files may lie in another.
    pub overlays: Vec<Layer>,
    /// Asked between entries, since a session's own rules decide how long the comparison takes.
    pub is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Filters {
    pub fn is_empty(&self) -> bool {
        self.since.is_none() && self.directory.as_os_str().is_empty() && self.exclude.is_empty() && !self.git
    }

    pub(crate) fn check_not_cancelled(&self) -> Result<(), LayerError> {
        if self.is_cancelled.as_ref().is_some_and(|is_cancelled| is_cancelled()) {
            return Err(LayerError::Refused(
                "the comparison was stopped for other work in the session".into(),
            ));
        }
        Ok(())
    }
}

/// Filters that have been checked against a layer.
pub struct CheckedFilters {
    pub filters: Filters,
    /// With `git`, absent only if the directory is among a repository's own files.
    repository: Option<Repository>,
    /// With `git`, what earlier commits have put. No index tracks that, but its edits and its deletion count.
    committed: Option<Ledger>,
    /// Whether the overlay is a `.git`, whose files `exclude` must name as it would from the working tree.
    is_git_directory: bool,
}

impl CheckedFilters {
    pub fn new(layer: &Layer, filters: Filters) -> Result<Self, LayerError> {
        let is_at_root = filters.directory.as_os_str().is_empty();
        let is_git_directory = is_at_root && layer.origin.workspace.ends_with(GIT_DIRECTORY);
        if !filters.git && is_at_root {
            return Ok(Self { filters, repository: None, committed: None, is_git_directory });
        }
        let directory: PathBuf = layer.origin.workspace.join(&filters.directory).components().collect();
        let mut files = SessionFiles::new(layer, &filters);
        if !files.directory(&directory, State::Now)?.exists()
            && !files.directory(&directory, State::Before)?.exists()
        {
            return Err(LayerError::Invalid(format!(
                "path {directory:?} is not a directory in the session, or leads through a symlink"
            )));
        }
        let repository = if filters.git { Repository::find(&mut files, &directory)? } else { None };
        let committed = layer.directory().filter(|_| filters.git).map(Ledger::load).transpose()?;
        Ok(Self { filters, repository, committed, is_git_directory })
    }

    /// What a patch puts before each name: the way from the top of the repository to the directory.
    pub fn patch_prefix(&self) -> &Path {
        self.repository.as_ref().map_or(Path::new(""), |repository| &repository.prefix)
    }

    pub fn selector(&self) -> Result<Selector<'_>, LayerError> {
        let is_since = self.filters.since.is_some();
        let git = self.repository.as_ref().map(|repository| GitRules::new(repository, is_since));
        Ok(Selector { checked: self, git: git.transpose()? })
    }
}

/// Whether the filters take an entry as the old side of a change, and as the new. For a directory, whether
/// they may take anything in it.
#[derive(Clone, Copy)]
pub struct Selected {
    pub old: bool,
    pub new: bool,
}

impl Selected {
    fn both(is_selected: bool) -> Self {
        Self { old: is_selected, new: is_selected }
    }
}

/// Follows a walk. Its paths are relative to the overlay's root, and name entries of the directory that it
/// entered last.
pub struct Selector<'a> {
    checked: &'a CheckedFilters,
    git: Option<GitRules<'a>>,
}

impl Selector<'_> {
    /// `path` from the chosen directory, if it lies strictly below that.
    fn below<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        // This runs for each ignored file, and comparing components would be the largest part of that.
        let directory = &self.checked.filters.directory;
        let below =
            if directory.as_os_str().is_empty() { path } else { path.strip_prefix(directory).ok()? };
        (!below.as_os_str().is_empty()).then_some(below)
    }

    pub fn selects(&self, path: &Path, meta: &Meta) -> Selected {
        if self.checked.filters.git && !meta.is_dir() && git_mode(meta).is_none() {
            return Selected::both(false);
        }
        self.selects_kind(path, meta.is_dir())
    }

    /// False if `path` is left out whatever lies there, so that it needs no `stat`.
    pub fn may_select(&self, path: &Path) -> bool {
        [false, true]
            .into_iter()
            .map(|is_dir| self.selects_kind(path, is_dir))
            .any(|side| side.old || side.new)
    }

    fn selects_kind(&self, path: &Path, is_dir: bool) -> Selected {
        if self.checked.filters.git && self.git.is_none() {
            return Selected::both(false);
        }
        let Some(below) = self.below(path) else {
            return Selected::both(is_dir && self.checked.filters.directory.starts_with(path));
        };
        if self.is_excluded(below, is_dir) {
            return Selected::both(false);
        }
        let Selected { old, new } =
            self.git.as_ref().map_or(Selected::both(true), |git| git.selects(below, is_dir));
        let was_put =
            |ledger: &Ledger| if is_dir { ledger.has_content_below(path) } else { ledger.has_content(path) };
        Selected { old: old || new && self.checked.committed.as_ref().is_some_and(was_put), new }
    }

    fn is_excluded(&self, below: &Path, is_dir: bool) -> bool {
        if self.checked.filters.exclude.is_empty() {
            return false;
        }
        let excludes = |path: &Path, is_dir| {
            self.checked.filters.exclude.excludes(
                path.as_os_str().as_encoded_bytes(),
                is_dir,
                Case::Sensitive,
            ) == Some(true)
        };
        if self.checked.is_git_directory {
            let git_directory = Path::new(GIT_DIRECTORY);
            return excludes(git_directory, true) || excludes(&git_directory.join(below), is_dir);
        }
        excludes(below, is_dir)
    }

    /// Goes into a selected directory. Returns false, and stays out, if that is another repository.
    pub fn enter(&mut self, path: &Path, directory: &MergedDir) -> Result<bool, LayerError> {
        match (self.below(path), &mut self.git) {
            (Some(below), Some(git)) => git.enter(below, directory),
            _ => Ok(true),
        }
    }

    pub fn leave(&mut self, path: &Path) {
        if let (Some(_), Some(git)) = (self.below(path), &mut self.git) {
            git.leave();
        }
    }

    pub fn staging(&self, path: &Path) -> Staging {
        self.below(path).zip(self.git.as_ref()).map(|(below, git)| git.staging(below)).unwrap_or_default()
    }
}
