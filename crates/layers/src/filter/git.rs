//! Decides which entries `git add -A` would stage, from the index and the ignore rules.
//!
//! The rules are those that the session has now. A file counts as tracked if the index had it before or
//! has it now, so the answer is the same whether or not the session has run `git add` or `git commit`.

use std::borrow::Cow;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use gix_attributes::search::{MetadataCollection, Outcome};
use gix_attributes::{Search, StateRef};

use super::patterns::{Case, Patterns};
use super::repository::{Repository, RuleFiles, is_git_directory};
use super::staging::{LineEndings, Staging};
use super::{GIT_DIRECTORY, Selected};
use crate::error::LayerError;
use crate::git_index::IndexEntry;
use crate::merged::MergedDir;

const SUBMODULE_MODE: u32 = 0o160000;
/// The most that the ignore and attribute files of one comparison may add up to.
const MAX_RULES_MIB: usize = 16;

/// The rules of one directory that the walk is in.
struct Level {
    ignore: Patterns,
    /// Where the paths that `ignore` matches start, within a path from the top.
    offset: usize,
    /// Whether it or a directory above it is ignored. Only tracked files count then.
    is_ignored: bool,
    has_attributes: bool,
}

/// Its methods take paths from the chosen directory.
pub struct GitRules<'a> {
    repository: &'a Repository,
    /// Whether the old side is a checkpoint. Otherwise it stands for a fresh clone, with no untracked file.
    is_since: bool,
    case: Case,
    /// `info/exclude` first, then each directory from the top.
    levels: Vec<Level>,
    attributes: Search,
    /// `info/attributes`, which goes before all others.
    info_attributes: Search,
    attribute_names: MetadataCollection,
    rule_bytes: usize,
}

impl<'a> GitRules<'a> {
    pub fn new(repository: &'a Repository, is_since: bool) -> Result<Self, LayerError> {
        let Repository { info, prefix, rules, config, .. } = repository;
        info.check()?;
        let mut names = MetadataCollection::default();
        let attributes = Search::new_globals(None::<PathBuf>, &mut Vec::new(), &mut names)?;
        let mut info_attributes = Search::default();
        info_attributes.add_patterns_buffer(&info.attributes, PathBuf::new(), None, &mut names, true)?;
        let ignore = Patterns::from_file(&info.ignore);
        let mut git = Self {
            repository,
            is_since,
            case: if config.ignores_case { Case::Fold } else { Case::Sensitive },
            levels: vec![Level { ignore, offset: 0, is_ignored: false, has_attributes: false }],
            attributes,
            info_attributes,
            attribute_names: names,
            rule_bytes: 0,
        };
        for (depth, files) in rules.iter().enumerate() {
            git.push(&prefix.iter().take(depth).collect::<PathBuf>(), files)?;
        }
        Ok(git)
    }

    fn path_from_top<'p>(&self, path: &'p Path) -> Cow<'p, [u8]> {
        let prefix = &self.repository.prefix;
        if prefix.as_os_str().is_empty() {
            return path.as_os_str().as_encoded_bytes().into();
        }
        prefix.join(path).into_os_string().into_vec().into()
    }

    /// `directory` is a path from the top.
    fn push(&mut self, directory: &Path, files: &RuleFiles) -> Result<(), LayerError> {
        files.check()?;
        self.rule_bytes += files.ignore.len() + files.attributes.len();
        if self.rule_bytes > MAX_RULES_MIB << 20 {
            return Err(LayerError::Refused(format!(
                "git: the .gitignore and .gitattributes files add up to more than {MAX_RULES_MIB} MiB"
            )));
        }
        let path = directory.as_os_str().as_encoded_bytes();
        let is_top = path.is_empty();
        let has_attributes = !files.attributes.is_empty();
        if has_attributes {
            let source = directory.join(".gitattributes");
            let names = &mut self.attribute_names;
            self.attributes.add_patterns_buffer(
                &files.attributes,
                source,
                Some(Path::new("")),
                names,
                is_top,
            )?;
        }
        let is_ignored = !is_top && self.is_ignored(path, true);
        let offset = if is_top { 0 } else { path.len() + 1 };
        self.levels.push(Level {
            ignore: Patterns::from_file(&files.ignore),
            offset,
            is_ignored,
            has_attributes,
        });
        Ok(())
    }

    fn is_ignored(&self, path: &[u8], is_dir: bool) -> bool {
        let decide = |level: &Level| level.ignore.excludes(&path[level.offset..], is_dir, self.case);
        self.levels.last().is_some_and(|parent| parent.is_ignored)
            || self.levels.iter().rev().find_map(decide).unwrap_or(false)
    }

    /// Its entry in the session's index, or else in the earlier one.
    fn index_entry(&self, path: &[u8]) -> Option<&'a IndexEntry> {
        let Repository { tracked_now, tracked_before, .. } = self.repository;
        tracked_now.as_ref().and_then(|now| now.get(path)).or(tracked_before.get(path))
    }

    fn tracks_below(&self, directory: &[u8]) -> bool {
        let Repository { tracked_now, tracked_before, .. } = self.repository;
        tracked_now.iter().chain([tracked_before]).any(|tracked| tracked.has_below(directory))
    }

    pub fn selects(&self, path: &Path, is_dir: bool) -> Selected {
        let path = self.path_from_top(path);
        if path.rsplit(|byte| *byte == b'/').next() == Some(GIT_DIRECTORY.as_bytes()) {
            return Selected::both(false);
        }
        let before = &self.repository.tracked_before;
        let (was_tracked, is_tracked) = match (!is_dir).then(|| self.index_entry(&path)) {
            None => (before.has_below(&path), self.tracks_below(&path)),
            // An edit that was staged first is not hidden by the flag.
            Some(Some(entry))
                if entry.is_assumed_unchanged && before.get(&path).is_some_and(|old| old.id == entry.id) =>
            {
                return Selected::both(false);
            }
            Some(Some(_)) => (before.get(&path).is_some(), true),
            Some(None) => (false, false),
        };
        let new = is_tracked || !self.is_ignored(&path, is_dir);
        Selected { old: if self.is_since { new } else { was_tracked }, new }
    }

    /// Returns false for a submodule or another repository, whose files git does not stage.
    pub fn enter(&mut self, path: &Path, directory: &MergedDir) -> Result<bool, LayerError> {
        let from_top = self.path_from_top(path);
        if !self.tracks_below(&from_top) {
            let has_git = match directory.entry(GIT_DIRECTORY.as_ref())? {
                Some((_, meta)) if meta.is_dir() => {
                    is_git_directory(&directory.child(GIT_DIRECTORY.as_ref())?)?
                }
                Some((_, meta)) => meta.size > 0,
                None => false,
            };
            if has_git || self.index_entry(&from_top).is_some_and(|entry| entry.mode == SUBMODULE_MODE) {
                return Ok(false);
            }
        }
        self.push(&self.repository.prefix.join(path), &RuleFiles::read(directory)?).map(|()| true)
    }

    pub fn leave(&mut self) {
        if self.levels.pop().is_some_and(|level| level.has_attributes) {
            self.attributes.pop_pattern_list();
        }
    }

    /// See "Checking-out and checking-in" in gitattributes(5).
    pub fn staging(&self, path: &Path) -> Staging {
        const UNAPPLIED: [&str; 3] = ["filter", "ident", "working-tree-encoding"];
        let path = self.path_from_top(path);
        let mut outcome = Outcome::default();
        outcome.initialize_with_selection(
            &self.attribute_names,
            ["text", "crlf", "eol"].iter().chain(&UNAPPLIED),
        );
        for search in [&self.info_attributes, &self.attributes] {
            if !outcome.is_done() {
                search.pattern_matching_relative_path((*path).into(), self.case, Some(false), &mut outcome);
            }
        }
        let states: Vec<_> = outcome.iter_selected().map(|found| found.assignment.state).collect();
        let [text, crlf, eol, others @ ..] = states.as_slice() else { unreachable!("each name has a state") };
        let is = |state: &StateRef, value: &str| state.as_bstr().is_some_and(|found| found == value);
        let config = &self.repository.config;
        let line_endings = match if text.is_unspecified() { crlf } else { text } {
            StateRef::Unset => LineEndings::Keep,
            text if is(text, "auto") => LineEndings::ConvertText,
            text if text.is_set() || is(text, "input") || is(eol, "lf") || is(eol, "crlf") => {
                LineEndings::Convert
            }
            _ if config.autocrlf => LineEndings::ConvertText,
            _ => LineEndings::Keep,
        };
        let entry = self.repository.tracked_before.get(&path).or(self.index_entry(&path));
        let is_executable = entry.is_some_and(|entry| entry.mode & 0o100 != 0);
        Staging {
            line_endings,
            staged_id: entry.map(|entry| entry.id.clone()),
            is_executable: config.ignores_file_mode.then_some(is_executable),
            uses_sha256: config.uses_sha256,
            unapplied_attribute: UNAPPLIED
                .into_iter()
                .zip(others)
                .find(|(_, state)| state.is_set())
                .map(|(name, _)| name),
        }
    }
}
