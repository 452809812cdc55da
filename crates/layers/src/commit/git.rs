//! What a commit knows of git repositories, whose files depend on one another.
//!
//! A ref needs its objects. So two sides conflict if each has changed refs or removed objects, even
//! at different paths. And an index whose only change is to its cached file times has not changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fs::{Meta, Order, Time};

use super::history::History;
use super::plan::Planner;
use crate::baseline::Baselines;
use crate::directory::{Directory, Need};
use crate::frame::{Frame, Leaf};
use crate::git_index::{self, IndexDigest, ROOT_INDEX};
use crate::tree::{self, Found};

/// Where a git directory keeps its refs. A linked worktree's has the same.
const REFS: [&str; 4] = ["HEAD", "packed-refs", "refs", "reftable"];
/// A path may have these names at many levels. Only the first few are tried.
const MAX_CANDIDATES: usize = 4;

/// For each directory that may be a git directory, the entries in which a commit changes refs or removes
/// objects.
#[derive(Default)]
pub struct Repositories(pub BTreeMap<PathBuf, BTreeSet<PathBuf>>);

/// A directory of packs, or of loose objects.
fn holds_objects(name: &OsStr) -> bool {
    name == "pack" || name.len() == 2 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
}

/// The entries on the way to the file at `path` that would hold refs, if they lay in a git directory.
fn ref_entries(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors()
        .filter(|entry| entry.file_name().is_some_and(|name| REFS.iter().any(|refs| name == *refs)))
}

impl Repositories {
    pub fn may_be_ref(path: &Path) -> bool {
        ref_entries(path).next().is_some()
    }

    pub fn note_write(&mut self, path: &Path) {
        let entries: Vec<_> = ref_entries(path).collect();
        for entry in entries.into_iter().rev().take(MAX_CANDIDATES) {
            let is_in_worktree = entry.iter().nth_back(2) == Some("worktrees".as_ref());
            self.insert(entry.ancestors().nth(if is_in_worktree { 3 } else { 1 }), entry);
        }
    }

    pub fn note_removal(&mut self, path: &Path) {
        self.note_write(path);
        if let Some(objects) = path.ancestors().nth(2).filter(|objects| objects.ends_with("objects"))
            && path.iter().nth_back(1).is_some_and(holds_objects)
        {
            self.insert(objects.parent(), objects);
        }
    }

    /// A repository conflicts as a whole, so only a commit of all changes moves its baseline.
    pub fn note_whole_commit(&self, baselines: &mut Baselines, now: Time) {
        self.0.keys().for_each(|path| baselines.note_repository(path, now));
    }

    fn insert(&mut self, repository: Option<&Path>, entry: &Path) {
        if let Some(repository) = repository {
            self.0.entry(repository.into()).or_default().insert(entry.into());
        }
    }
}

impl Planner<'_> {
    /// What the index at `path` staged when the session began, or last committed it.
    fn base_index(&self, path: &Path) -> Option<IndexDigest> {
        self.previous.baselines.index(path).or(self.origin.git_index().filter(|_| path == ROOT_INDEX))
    }

    /// Whether `leaf` is an index in which the session has staged nothing that the workspace must get.
    pub fn is_unchanged_index(&mut self, frame: &Frame, path: &Path, leaf: &Leaf) -> io::Result<bool> {
        if !git_index::is_index_path(path) {
            return Ok(false);
        }
        let ours = git_index::digest(&leaf.parent.directory, &leaf.name, &leaf.meta);
        let is_unchanged = match frame.existing(&leaf.name)? {
            Some(theirs) if ours.is_some() => {
                // If it was there before the session's first git command, the session has seen and undone it.
                let is_unseen = self.previous.baselines.index(path).is_some()
                    || frame.identity.1.is_some_and(|copied_at| theirs.latest_ctime() > copied_at);
                git_index::is_refreshed(frame, path, leaf)
                    || ours == self.base_index(path)
                        && is_unseen
                        && !self.is_base_index(frame.workspace_dir.as_deref(), path, &theirs)
            }
            _ => false,
        };
        if is_unchanged || !self.only_adds() || frame.existing(&leaf.name)?.is_none() {
            self.ledger.baselines.note_index(path, ours);
        }
        Ok(is_unchanged)
    }

    /// Whether the workspace's file at `path` is an index in which no one else has staged anything.
    pub fn is_base_index(&self, parent: Option<&Directory>, path: &Path, meta: &Meta) -> bool {
        let base = git_index::is_index_path(path).then(|| self.base_index(path)).flatten();
        base.is_some() && base == parent.and_then(|parent| git_index::digest(parent, "index".as_ref(), meta))
    }

    /// The commit's changes to those repositories in which someone else has changed refs or removed objects.
    pub fn repository_conflicts(&self, workspace: &Directory) -> io::Result<Vec<PathBuf>> {
        let mut conflicts = Vec::new();
        for (path, entries) in &self.effects.repositories.0 {
            // The layer can hold a longer path than the kernel opens at once, and git cannot use one.
            let Ok(Some(repository)) = workspace.child(Path::new(".").join(path), Need::Read) else {
                continue;
            };
            let is_git = repository.stat("HEAD".as_ref())?.is_some()
                && repository.child("objects", Need::Read)?.is_some()
                && repository.child("refs", Need::Read)?.is_some();
            if is_git
                && self.last_repository_change(&repository, path)?
                    > self.previous.baselines.of_repository(path, self.options.began)
            {
                conflicts.extend(entries.iter().cloned());
            }
        }
        Ok(conflicts)
    }

    /// When someone else last changed its refs, or may have removed objects.
    fn last_repository_change(&self, repository: &Directory, path: &Path) -> io::Result<Time> {
        let mut last = Time::MIN;
        for name in REFS.into_iter().chain(["objects", "worktrees"]) {
            tree::descend(repository, name.as_ref(), |order, found: Found| {
                if order == Order::Post {
                    return io::Result::Ok(true);
                }
                let depth = found.path.iter().count();
                let full = path.join(found.path);
                let (counts, is_entered) = match name {
                    "objects" => (depth == 1 || holds_objects(found.name), depth == 1),
                    "worktrees" if depth < 3 => (false, true),
                    _ => [Repositories::may_be_ref(found.path); 2].into(),
                };
                if counts && found.meta.is_dir() {
                    last = last.max(self.last_foreign_removal(&full, found.meta));
                } else if counts {
                    last = last.max(self.foreign_change(found.parent, found.name, &full, found.meta)?);
                }
                Ok(is_entered)
            })?;
        }
        Ok(last)
    }

    /// Outside a commit, a directory's times do not tell a removal from an addition.
    fn last_foreign_removal(&self, path: &Path, meta: &Meta) -> Time {
        let History { changed, lost_entry, .. } = self.history(path, meta, None);
        // With whole seconds, the session's own commit would otherwise count.
        let changed = if meta.has_coarse_times() && meta.ctime <= self.previous.baselines.last_commit_in(path)
        {
            meta.ctime
        } else {
            changed
        };
        lost_entry.min(self.previous.baselines.foreign_directory_change(path, changed))
    }
}
