//! Reports an entry of the earlier state that the session has removed, and all below it.

use std::ffi::{OsStr, OsString};

use execd_sys::IoContext;

use super::{Comparer, Side};
use crate::error::LayerError;
use crate::merged::MergedDir;
use crate::walk::{MAX_DEPTH, Walk};

/// What became of the entry's name.
#[derive(Clone, Copy, PartialEq)]
pub enum Removed {
    /// The session has nothing there, so the entry itself is reported too.
    WithItsName,
    /// It was a directory, and the filters take the file that has replaced it.
    ForSelectedLeaf,
    ForOtherLeaf,
}

/// A removed directory whose entries are being reported.
struct OpenDirectory {
    directory: MergedDir,
    /// Those still to do, the next one last.
    names: Vec<OsString>,
    /// Whether the filters have taken all of its entries so far.
    is_whole: bool,
    has_entries: bool,
}

impl OpenDirectory {
    fn new(directory: MergedDir, names: Vec<OsString>) -> Self {
        Self { directory, names, is_whole: true, has_entries: false }
    }
}

impl Comparer<'_> {
    /// A directory comes after its content, and only if the filters take all of that. Returns whether they
    /// take the entry itself.
    pub(super) fn removal(&mut self, walk: &Walk, name: &OsStr, how: Removed) -> Result<bool, LayerError> {
        let mut path = walk.path().to_owned();
        let mut open = vec![OpenDirectory::new(walk.frame().base.clone(), vec![name.into()])];
        // The directory that has just been finished, whose own turn comes now.
        let mut finished: Option<OpenDirectory> = None;
        loop {
            self.filters.check_not_cancelled()?;
            let depth = open.len();
            let here = open.last_mut().expect("the first one ends the loop");
            let Some(name) = here.names.last() else {
                if depth == 1 {
                    return Ok(here.is_whole);
                }
                self.selector.leave(&path);
                finished = open.pop();
                continue;
            };
            let content = finished.take();
            if content.is_none() {
                path.push(name);
            }
            let entry = here.directory.entry(name).context(format_args!("compare {path:?}"))?;
            let entry = entry.filter(|(_, meta)| !meta.is_mount_point && !walk.protected().contains(&path));
            if let Some((parent, meta)) = entry {
                let is_selected = match content {
                    // As `git apply` does, `git` removes a directory only along with its files.
                    Some(OpenDirectory { is_whole, has_entries, .. }) => {
                        is_whole && (has_entries || !self.filters.git || how == Removed::ForSelectedLeaf)
                    }
                    None if meta.is_dir() => {
                        let selected = self.selector.selects(&path, &meta);
                        // Git has no use for an untracked directory's files, but it may be empty and in the way.
                        if selected.old || selected.new && how == Removed::ForSelectedLeaf {
                            if depth > MAX_DEPTH {
                                let cause =
                                    format!("a removed tree is more than {MAX_DEPTH} directories deep");
                                return Err(LayerError::Refused(cause));
                            }
                            self.findings.has_displaced_directory = true;
                            let child =
                                here.directory.child(name).context(format_args!("compare {path:?}"))?;
                            if self.selector.enter(&path, &child)? {
                                let mut names = child.names().context(format_args!("compare {path:?}"))?;
                                names.reverse();
                                open.push(OpenDirectory::new(child, names));
                                continue;
                            }
                            self.note_repository(&path);
                        }
                        false
                    }
                    None => self.selector.selects(&path, &meta).old,
                };
                let is_selected = is_selected && path.starts_with(&self.filters.directory);
                if is_selected && (depth > 1 || how == Removed::WithItsName) {
                    self.report_removal(&path, Side { parent: &parent.directory, name, meta: &meta })?;
                }
                here.is_whole &= is_selected;
                here.has_entries = true;
            }
            here.names.pop();
            path.pop();
        }
    }
}
