//! Plans the removal of an entry of the workspace, file by file, so that each can be brought back.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::fs::{Meta, Order, Time};

use super::effects::ChangedDirectory;
use super::history::History;
use super::plan::Planner;
use super::recent::hash;
use super::step::Step;
use super::visibility::HiddenAt;
use crate::compare::ChangeKind;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::selection::Scope;
use crate::tree::{self, Found};
use crate::walk::Walk;

impl Planner<'_> {
    /// Plans to delete an entry of the walk's directory, which the layers have hidden since `hidden_at`.
    pub fn delete(&mut self, walk: &Walk, name: &OsStr, hidden_at: Time) -> Result<(), LayerError> {
        let path = walk.path().join(name);
        let scope = self.selection.scope(&path);
        let existing = walk.frame().existing(name)?.filter(|_| scope != Scope::Outside);
        let Some((meta, parent)) = existing.zip(walk.frame().workspace_dir.as_deref()) else { return Ok(()) };
        let hidden = HiddenAt(if self.previous.was_hidden(&path) { Time::MIN } else { hidden_at });
        let changed = if meta.is_dir() {
            self.history(&path, &meta, self.open_history().as_ref()).moved
        } else {
            self.foreign_change(parent, name, &path, &meta)?
        };
        if hidden.changed_since_hidden(self.previous, &path, &meta, changed) || self.only_adds() {
            // The first commit that skipped it has counted it already.
            self.report.skipped += u64::from(!self.previous.was_hidden(walk.path()));
            return Ok(());
        }
        if scope == Scope::Inside {
            self.count(&path, ChangeKind::Deleted);
        }
        self.take_tree(walk, name, hidden)
    }

    /// Plans to remove an entry of the walk's directory and all below it, except what the commit's paths
    /// leave out and what has changed since it was hidden.
    pub fn take_tree(&mut self, walk: &Walk, name: &OsStr, hidden: HiddenAt) -> Result<(), LayerError> {
        walk.check_unprotected(&walk.path().join(name))?;
        let Some(workspace_dir) = &walk.frame().workspace_dir else { return Ok(()) };
        let mut histories: Vec<History> = self.open_history().into_iter().collect();
        let visit = |order, Found { parent, name, path, meta }: Found| {
            let path = walk.path().join(path);
            let scope = self.selection.scope(&path);
            if order == Order::Post {
                let history = histories.pop().expect("each post-order visit follows a pre-order one");
                let is_taken =
                    scope == Scope::Inside && !hidden.keeps_directory(self.previous, &path, meta, &history);
                self.removals.push(Step::Leave(name.into()));
                if is_taken {
                    let attributes = parent.existing_child(name, Need::Read)?.attributes()?;
                    let slot = self.new_slot();
                    self.taken_directories
                        .extend(self.renames.get(&path).map(|new| (new, self.removals.len())));
                    let name = name.into();
                    let times = meta.times();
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
            if hidden.changed_since_hidden(self.previous, &path, meta, changed) {
                return Ok(false);
            }
            if scope == Scope::Inside {
                let is_in_chosen =
                    path.parent().is_some_and(|parent| self.selection.scope(parent) == Scope::Inside);
                if self.selection.filtered().is_some() || !is_in_chosen && path.parent() != Some(walk.path())
                {
                    self.count(&path, ChangeKind::Deleted);
                }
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
        Ok(tree::descend(workspace_dir, name, visit)
            .context(format_args!("read the workspace's {path:?}"))?)
    }

    /// Checks an entry's removal for a conflict, and adds its step. A directory gets its step later, after
    /// its content.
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
            Time::MIN
        } else {
            meta.btime.unwrap_or(Time::MIN)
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
