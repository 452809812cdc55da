//! The paths that a commit or a filtered archive is limited to.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::path::{Path, PathBuf};

use crate::compare::{ChangeKind, Comparison, MAX_CHANGES};
use crate::error::{LayerError, NameBudget};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// It is chosen.
    Inside,
    /// It leads to a chosen path.
    Above,
    Outside,
}

/// Its paths are relative to the overlay's root.
pub enum Selection {
    All,
    /// These paths and all below them. None lies below another.
    Trees(BTreeSet<PathBuf>),
    /// The differences that the filters select. A directory among them does not stand for its content.
    Differences(Differences),
}

pub struct Differences {
    chosen: BTreeMap<PathBuf, ChosenDifference>,
    /// The paths whose old entry the filters take, with all that it held.
    removable: HashSet<PathBuf>,
    /// As in `Findings`.
    pub has_displaced_directory: bool,
}

pub struct ChosenDifference {
    /// Absent if the list of changes does not give it.
    pub change: Option<ChangeKind>,
    /// What the new entry adds to an archive. Absent if there is none.
    pub new_bytes: Option<u64>,
    pub is_new_directory: bool,
}

impl Selection {
    pub fn new(paths: Option<&[PathBuf]>) -> Self {
        let Some(mut paths) = paths.map(<[_]>::to_vec) else { return Self::All };
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        Self::Trees(paths.into_iter().collect())
    }

    /// The differences of `comparison` that lie at or below `paths`.
    pub fn of_differences(comparison: &Comparison, paths: Option<&[PathBuf]>) -> Result<Self, LayerError> {
        let trees = Self::new(paths);
        let mut chosen = BTreeMap::new();
        let mut removable = HashSet::new();
        let mut linked = HashSet::new();
        let mut names = NameBudget::default();
        let findings = comparison.for_each(|difference| {
            let path = difference.path;
            let scope = trees.scope(path);
            if scope == Scope::Outside {
                return Ok(());
            }
            names.spend(path, "".as_ref())?;
            let [old, new] = [difference.old, difference.new].map(|side| side.map(|side| side.meta));
            if old.is_some_and(|old| new.is_none_or(|new| new.is_dir() != old.is_dir())) {
                removable.insert(path.to_owned());
            }
            if scope == Scope::Inside {
                let new_bytes = new.map(|meta| {
                    let has_content =
                        !meta.is_dir() && (meta.links == 1 || linked.insert((meta.dev, meta.inode)));
                    if has_content { meta.size } else { 0 }
                });
                let change = comparison.listed(&difference).map(|(change, _)| change);
                let is_new_directory = new.is_some_and(|meta| meta.is_dir());
                chosen.insert(path.to_owned(), ChosenDifference { change, new_bytes, is_new_directory });
            }
            if chosen.len() > MAX_CHANGES { Err(LayerError::TooMany { limit: MAX_CHANGES }) } else { Ok(()) }
        })?;
        // Unless the ledger has these, the next commit would take someone else's later edit for the session's.
        for path in findings.unchanged.into_iter().filter(|path| trees.scope(path) == Scope::Inside) {
            chosen
                .insert(path, ChosenDifference { change: None, new_bytes: Some(0), is_new_directory: false });
        }
        let has_displaced_directory = findings.has_displaced_directory;
        Ok(Self::Differences(Differences { chosen, removable, has_displaced_directory }))
    }

    pub fn scope(&self, path: &Path) -> Scope {
        let is_chosen = match self {
            Self::All => true,
            Self::Trees(trees) => {
                let before = trees.range::<Path, _>((Unbounded, Included(path))).next_back();
                before.is_some_and(|before| path.starts_with(before))
            }
            Self::Differences(_) => self.difference(path).is_some(),
        };
        if is_chosen {
            Scope::Inside
        } else if self.has_below(path) {
            Scope::Above
        } else {
            Scope::Outside
        }
    }

    /// Whether one of its own paths lies strictly below `path`.
    pub fn has_below(&self, path: &Path) -> bool {
        let after = (Excluded(path), Unbounded);
        let next = match self {
            Self::All => None,
            Self::Trees(trees) => trees.range::<Path, _>(after).next(),
            Self::Differences(all) => all.chosen.range::<Path, _>(after).next().map(|(path, _)| path),
        };
        next.is_some_and(|next| next.starts_with(path))
    }

    pub fn filtered(&self) -> Option<&Differences> {
        match self {
            Self::Differences(differences) => Some(differences),
            Self::All | Self::Trees(_) => None,
        }
    }

    pub fn difference(&self, path: &Path) -> Option<&ChosenDifference> {
        self.filtered()?.chosen.get(path)
    }

    /// Each directory comes directly before its content.
    pub fn differences(&self) -> impl Iterator<Item = (&PathBuf, &ChosenDifference)> {
        self.filtered().into_iter().flat_map(|differences| &differences.chosen)
    }

    /// Refuses if the workspace's entry at `path` must go, but the filters leave it or a part of it out.
    pub fn check_removable(&self, path: &Path) -> Result<(), LayerError> {
        if self.filtered().is_some_and(|differences| !differences.removable.contains(path)) {
            return Err(LayerError::Refused(format!(
                "the session replaced {path:?}, but the filters leave out what the workspace has there; \
                 nothing was committed"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_compared_by_whole_names() {
        let selection = Selection::new(Some(&["a/b", "a/b/c", "a.txt", "z"].map(PathBuf::from)));
        let scopes =
            ["", "a", "a/b", "a/b/d", "a/bb", "a.", "z/y"].map(|path| selection.scope(Path::new(path)));
        use Scope::*;
        assert_eq!(scopes, [Above, Above, Inside, Inside, Outside, Outside, Inside]);
    }
}
