//! Plans the removal of an entry of the workspace, file by file, so that each can be brought back.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use execd_sys::IoContext;

use super::effects::ChangedDirectory;
use super::history::History;
use super::plan::Planner;
use super::recent::hash;
use super::selection::Scope;
use super::step::Step;
use super::visibility::SeenUntil;
use crate::directory::{Directory, Need};
use crate::layer::LayerError;
use crate::meta::{Meta, Time};
use crate::tree::{self, Found, Order};
use crate::walk::Walk;

impl Planner<'_> {
    /// For an entry of the walk's directory that the session deleted, having seen it until `seen_until`.
    pub fn delete(&mut self, walk: &Walk, name: &OsStr, seen_until: Time) -> Result<(), LayerError> {
        let path = walk.path().join(name);
        let scope = self.selection.scope(&path);
        let existing = walk.frame().existing(name)?.filter(|_| scope != Scope::Outside);
        let Some((meta, parent)) = existing.zip(walk.frame().target.as_deref()) else { return Ok(()) };
        let sight = SeenUntil(if self.previous.was_hidden(&path) { Time::ALWAYS } else { seen_until });
        let changed = if meta.is_dir() {
            self.history(&path, &meta, self.open_history().as_ref()).moved
        } else {
            self.foreign_change(parent, name, &path, &meta)?
        };
        if sight.missed(self.previous, &path, &meta, changed) || self.only_adds() {
            // Once is enough to say so.
            self.report.skipped += u64::from(!self.previous.was_hidden(walk.path()));
            return Ok(());
        }
        self.report.deleted += u64::from(scope == Scope::Inside);
        self.take_tree(walk, name, sight)
    }

    /// Takes away what is chosen and was seen of an entry of the walk's directory, and of all below it.
    pub fn take_tree(&mut self, walk: &Walk, name: &OsStr, sight: SeenUntil) -> Result<(), LayerError> {
        walk.check_unprotected(&walk.path().join(name))?;
        let Some(target) = &walk.frame().target else { return Ok(()) };
        let mut histories: Vec<History> = self.open_history().into_iter().collect();
        let visit = |moment, Found { parent, name, path, meta }: Found| {
            let path = walk.path().join(path);
            let scope = self.selection.scope(&path);
            if moment == Order::Post {
                let history = histories.pop().expect("each departure follows an arrival");
                let is_taken =
                    scope == Scope::Inside && !sight.keeps_directory(self.previous, &path, meta, &history);
                self.removals.push(Step::Leave(name.into()));
                if is_taken {
                    let attributes = parent.existing_child(name, Need::Read)?.attributes()?;
                    let slot = self.new_slot();
                    self.taken_directories
                        .extend(self.renames.get(&path).map(|new| (new, self.removals.len())));
                    let (name, times) = (name.into(), meta.times());
                    self.removals.push(Step::TakeDirectory { name, slot, reused: false, attributes, times });
                }
                let before = Some(history);
                self.effects.directories.push(ChangedDirectory {
                    path,
                    before,
                    gets_attributes: false,
                    loses_entries: true,
                    is_taken,
                });
                return Ok(true);
            }
            if scope == Scope::Outside {
                return Ok(false);
            }
            let history = meta.is_dir().then(|| self.history(&path, meta, histories.last()));
            let changed = match history {
                Some(history) => history.moved,
                None => self.foreign_change(parent, name, &path, meta)?,
            };
            if sight.missed(self.previous, &path, meta, changed) {
                return Ok(false);
            }
            if scope == Scope::Inside {
                let is_in_chosen =
                    path.parent().is_some_and(|parent| self.selection.scope(parent) == Scope::Inside);
                self.report.deleted += u64::from(!is_in_chosen && path.parent() != Some(walk.path()));
                self.note_removal(parent, name, &path, meta)?;
            }
            if let Some(history) = history {
                self.note_move(&path, meta, &history);
                histories.push(history);
                self.removals.push(Step::Enter(name.into(), Some(meta.times())));
            }
            io::Result::Ok(meta.is_dir())
        };
        let path = walk.path().join(name);
        Ok(tree::descend(target, name, Need::Read, visit)
            .context(format_args!("read the workspace's {path:?}"))?)
    }

    /// A directory is taken later, once it is empty.
    pub fn note_removal(
        &mut self,
        parent: &Directory,
        name: &OsStr,
        path: &Path,
        meta: &Meta,
    ) -> io::Result<()> {
        // What a directory holds is looked at entry by entry.
        let changed = if !meta.is_dir() {
            self.note_displaced(parent, name, path, meta)?
        } else if self.previous.has_content(path) {
            Time::ALWAYS
        } else {
            meta.born.unwrap_or(Time::ALWAYS)
        };
        if let Some(conflicts) = &mut self.conflicts {
            conflicts.check_removal(path, meta, changed);
        }
        self.ledger.baselines.note_removal(path);
        if !meta.is_dir() {
            self.effects.removed.push(hash(&self.origin.workspace.join(path)));
            self.effects.repositories.note_removal(path);
            let slot = self.new_slot();
            self.removals.push(Step::Take { name: name.into(), slot, old: meta.into() });
        }
        Ok(())
    }
}
