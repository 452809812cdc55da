//! The paths that a git index tracks.

use std::ffi::OsStr;
use std::path::Path;

use crate::blob::hex;
use crate::error::LayerError;
use crate::git_index::{self, Index, IndexEntry};
use crate::merged::MergedDir;

/// Sorted by name.
#[derive(Default)]
pub struct Tracked(Vec<IndexEntry>);

impl Tracked {
    /// From the index in the git directory at `path`. A new repository has none.
    pub fn read(directory: &MergedDir, path: &Path) -> Result<Self, LayerError> {
        let damaged = |name: &OsStr| {
            LayerError::Refused(format!("git: {:?} is damaged, too large or unreadable", path.join(name)))
        };
        let read = |name: &OsStr| {
            let Some((holder, meta)) = directory.entry(name)? else { return Ok(Index::default()) };
            git_index::read(&holder.directory, name, &meta).ok_or_else(|| damaged(name))
        };
        let Index { mut entries, split } = read("index".as_ref())?;
        if let Some(split) = split {
            let shared = read(format!("sharedindex.{}", hex(&split.shared_id)).as_ref())?;
            entries = split.merge(entries, shared.entries).map_err(|_| damaged("index".as_ref()))?;
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self(entries))
    }

    pub fn get(&self, path: &[u8]) -> Option<&IndexEntry> {
        self.0
            .get(self.0.partition_point(|entry| entry.name.as_slice() < path))
            .filter(|entry| entry.name == path)
    }

    pub fn has_below(&self, directory: &[u8]) -> bool {
        let is_before = |entry: &IndexEntry| match entry.name.strip_prefix(directory) {
            Some(rest) => rest.first().is_none_or(|next| *next < b'/'),
            None => entry.name.as_slice() < directory,
        };
        let first = self.0.get(self.0.partition_point(is_before));
        first.and_then(|entry| entry.name.strip_prefix(directory)).is_some_and(|rest| rest.starts_with(b"/"))
    }
}
