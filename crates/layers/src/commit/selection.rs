//! The paths that a commit is limited to.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// It is a chosen path, or lies below one.
    Inside,
    /// It leads to a chosen path.
    Above,
    Outside,
}

/// No path in it lies below another.
pub struct Selection(Option<BTreeSet<PathBuf>>);

impl Selection {
    pub fn new(paths: Option<&[PathBuf]>) -> Self {
        Self(paths.map(|paths| {
            let mut paths = paths.to_vec();
            paths.sort();
            paths.dedup_by(|later, earlier| later.starts_with(earlier));
            paths.into_iter().collect()
        }))
    }

    pub fn scope(&self, path: &Path) -> Scope {
        let Some(chosen) = &self.0 else { return Scope::Inside };
        let before = chosen.range::<Path, _>((Unbounded, Included(path))).next_back();
        let after = chosen.range::<Path, _>((Included(path), Unbounded)).next();
        if before.is_some_and(|before| path.starts_with(before)) {
            Scope::Inside
        } else if after.is_some_and(|after| after.starts_with(path)) {
            Scope::Above
        } else {
            Scope::Outside
        }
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
