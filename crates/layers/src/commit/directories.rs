//! Plans what becomes of each directory: whether it is made, what it loses, and its attributes.

use std::io;

use execd_sys::fs::Time;

use super::effects::ChangedDirectory;
use super::history::History;
use super::plan::Planner;
use super::privilege::PrivilegeFilter;
use super::step::{StageSlot, Step};
use crate::attributes::Attributes;
use crate::compare::ChangeKind;
use crate::error::LayerError;
use crate::ledger::{DirectoryStamp, Stamp};
use crate::selection::Scope;
use crate::walk::Walk;

/// A directory that the walk has entered and not yet left.
pub struct OpenDirectory {
    /// The lengths of `removals` and `additions`, before its own first steps and after them.
    before: [usize; 2],
    inside: [usize; 2],
    /// Absent if the commit leaves the directory itself alone.
    stamp: Option<DirectoryStamp>,
    /// If it replaces the workspace's directory: when it began to hide that one.
    hidden_at: Option<Time>,
    /// Its slot in the staging directory, if the workspace lacks it.
    slot: Option<StageSlot>,
    /// The history of the workspace's directory, if there is one.
    pub history: Option<History>,
    /// When the workspace's directory, or one above it, was last moved.
    pub moved: Time,
    /// Whether the workspace's directory, or one above it, has been swapped since the session wrote in it.
    pub is_swapped: bool,
}

impl Planner<'_> {
    fn lengths(&self) -> [usize; 2] {
        [self.removals.len(), self.additions.len()]
    }

    /// The history of the workspace's directory that the plan entered last.
    pub fn open_history(&self) -> Option<History> {
        self.open.last().and_then(|entered| entered.history)
    }

    pub fn enter(&mut self, walk: &mut Walk) -> Result<(), LayerError> {
        let frame = walk.frame();
        let path = walk.path();
        let before = self.lengths();
        let obstacle = walk
            .parent()
            .filter(|_| frame.workspace_dir.is_none())
            .map(|parent| parent.existing(&frame.name));
        let obstacle = obstacle.transpose()?.flatten();
        let scope = self.selection.scope(path);
        let mut entered = OpenDirectory {
            before,
            inside: before,
            stamp: None,
            hidden_at: None,
            slot: None,
            history: None,
            moved: self.open.last().map_or(Time::MIN, |parent| parent.moved),
            is_swapped: self.open.last().is_some_and(|parent| parent.is_swapped),
        };
        if scope == Scope::Outside || obstacle.is_some() && self.only_adds() {
            self.report.skipped += u64::from(scope != Scope::Outside);
            self.open.push(entered);
            walk.skip_content();
            return Ok(());
        }
        if let Some(workspace_dir) = &frame.workspace_dir {
            let meta = workspace_dir.meta()?;
            let history = self.history(path, &meta, self.open_history().as_ref());
            self.note_move(path, &meta, &history);
            entered.history = Some(history);
            if meta.btime <= Some(self.baseline(path)) && history.moved > self.baseline(path) {
                entered.moved = entered.moved.max(history.moved);
            }
            entered.is_swapped |= self.conflicts.is_some() && self.is_swapped(walk, &meta, &history)?;
        }
        let hidden = frame.hidden_names()?;
        if scope == Scope::Inside && !(self.only_adds() && frame.workspace_dir.is_some()) {
            entered.stamp = Some(DirectoryStamp {
                identity: frame.identity,
                attributes: frame.attributes()?,
                mtime: frame.meta.mtime,
                replaces: frame.hidden_since.is_some(),
                hid_entries: !hidden.is_empty()
                    || self.previous.directory(path).is_some_and(|old| old.hid_entries),
            });
        }
        let hidden_at =
            frame.hidden_since.map(|since| self.hidden_at(walk, since, entered.history)).transpose()?;
        let name = || frame.name.clone();
        match &frame.workspace_dir {
            Some(_) if walk.is_at_root() => {}
            Some(workspace_dir) => {
                let enter = Step::Enter(name(), Some(workspace_dir.meta()?.times()));
                self.removals.push(enter.clone());
                self.additions.push(enter);
            }
            None => {
                let slot = *entered.slot.insert(self.new_slot());
                self.additions.extend([Step::PutDirectory { name: name(), slot }, Step::Enter(name(), None)]);
            }
        }
        self.open.push(OpenDirectory { inside: self.lengths(), hidden_at, ..entered });
        hidden.iter().try_for_each(|name| self.delete(walk, name, hidden_at.unwrap_or(Time::MAX)))
    }

    /// When the walk's directory began to hide the workspace's, as `HiddenAt` means it. `since` is the
    /// walk's estimate, from the directory's btime.
    fn hidden_at(&self, walk: &Walk, since: Time, history: Option<History>) -> io::Result<Time> {
        let inherited = self.open.last().and_then(|parent| parent.hidden_at);
        // It may have been made earlier under another name, but it was not here at the last commit.
        let until = inherited.unwrap_or(since.max(self.fresh_at(walk.path())));
        let Some(workspace_dir) =
            walk.frame().workspace_dir.as_ref().map(|workspace_dir| workspace_dir.meta()).transpose()?
        else {
            return Ok(until);
        };
        // The session may have had "no such directory" cached, and made its own.
        let is_recent = inherited.is_none()
            && workspace_dir.btime.is_some_and(|btime| btime > self.fresh_at(walk.path()));
        // Without a btime, any directory that has changed may be new. Only its older entries were surely seen.
        let may_be_recent = inherited.is_none()
            && workspace_dir.btime.is_none()
            && history.is_some_and(|history| history.changed > self.fresh_at(walk.path()));
        let was_moved_here = history.is_some_and(|history| history.moved > until);
        Ok(if is_recent || was_moved_here || self.previous.was_hidden(walk.path()) {
            Time::MIN
        } else if may_be_recent {
            self.fresh_at(walk.path())
        } else {
            until
        })
    }

    pub fn leave(&mut self, walk: &Walk) -> Result<(), LayerError> {
        let frame = walk.frame();
        let path = walk.path();
        let OpenDirectory { before, inside, stamp, slot, history, is_swapped, .. } =
            self.open.pop().expect("each leave follows an enter");
        let [has_removals, has_additions] = [0, 1].map(|pass| self.lengths()[pass] > inside[pass]);
        let (same_attributes, same_times) =
            stamp.as_ref().map_or(Ok((true, true)), |stamp| self.compare(walk, stamp, history))?;
        let leave = (!walk.is_at_root()).then(|| Step::Leave(frame.name.clone()));
        if has_removals {
            self.removals.extend(leave.clone());
        } else {
            self.removals.truncate(before[0]);
        }
        if let Some(mut stamp) = stamp {
            // The filters may leave out deletions in it, which a later commit must still make.
            if self.selection.filtered().is_some() && frame.workspace_dir.is_some() {
                stamp.replaces &= self.previous.was_hidden(path);
            }
            self.ledger.insert(path, Stamp::Directory(stamp));
        }
        if !has_removals && !has_additions && same_attributes && same_times {
            self.additions.truncate(before[1]);
            return Ok(());
        }
        if walk.protected().iter().any(|protected| protected == path) {
            return Err(LayerError::Refused(format!(
                "the session changed {path:?}, which is now a mount point"
            )));
        }
        if let Some(slot) = slot {
            walk.check_unprotected(path)?;
            self.count(path, ChangeKind::Added);
            self.new_directories.insert(path.into(), slot);
            if let Some(parent) = walk.parent().and_then(|parent| parent.workspace_dir.as_deref())
                && let Some(obstacle) = parent.stat(&frame.name)?
            {
                self.selection.check_removable(path)?;
                self.note_removal(parent, &frame.name, path, &obstacle)?;
            }
            if let Some(conflicts) = self.conflicts.as_mut().filter(|_| is_swapped) {
                conflicts.add(path);
            }
        }
        let gets_attributes = (!same_attributes || slot.is_some()) && self.set_attributes(walk, history)?;
        let changed = ChangedDirectory {
            path: path.into(),
            before: history,
            gets_attributes,
            loses_entries: has_removals,
            is_taken: false,
        };
        self.effects.directories.push(changed);
        // Renaming a file into a directory touches it, though editing the file did not.
        let times = match &frame.workspace_dir {
            Some(workspace_dir) if same_times => workspace_dir.meta()?.times(),
            _ => frame.meta.times(),
        };
        let is_chosen = self.selection.scope(path) == Scope::Inside && !self.only_adds();
        self.additions
            .extend((is_chosen || slot.is_some()).then_some(Step::SetTimes(times)).into_iter().chain(leave));
        Ok(())
    }

    /// Whether the session has left the directory's attributes, and its times, as the workspace last got
    /// them.
    fn compare(
        &mut self,
        walk: &Walk,
        stamp: &DirectoryStamp,
        history: Option<History>,
    ) -> io::Result<(bool, bool)> {
        Ok(match self.previous.directory(walk.path()) {
            Some(old) if old.identity == stamp.identity => {
                (old.attributes == stamp.attributes, old.mtime == stamp.mtime)
            }
            None if walk.is_at_root() => {
                (self.origin.root == stamp.attributes, self.origin.root_mtime == stamp.mtime)
            }
            // The session only passed through it, and someone else has removed it since.
            _ if walk.frame().workspace_dir.is_none() && !stamp.replaces => (true, true),
            _ => (self.keeps_its_own_attributes(walk, stamp, history)?, false),
        })
    }

    /// The overlay copies a directory's attributes when anything in it first changes. If they
    /// differ from the workspace's now, and that one was changed later, they are probably just stale.
    fn keeps_its_own_attributes(
        &mut self,
        walk: &Walk,
        stamp: &DirectoryStamp,
        history: Option<History>,
    ) -> io::Result<bool> {
        let frame = walk.frame();
        let copied_at = stamp.identity.1.unwrap_or(Time::MAX);
        let Some(workspace_dir) = frame.workspace_dir.as_ref().filter(|_| !stamp.replaces) else {
            return Ok(false);
        };
        let meta = workspace_dir.meta()?;
        let known_at = copied_at.max(self.baseline(walk.path()));
        let keeps = history.is_some_and(|history| history.changed_itself > known_at)
            && Attributes::read(workspace_dir, &meta)? != stamp.attributes;
        if keeps {
            self.report.note_drop(walk.path(), "mode, owner and attributes, as the workspace's are newer");
        }
        Ok(keeps)
    }

    /// Returns whether they differ from the workspace's.
    fn set_attributes(&mut self, walk: &Walk, history: Option<History>) -> io::Result<bool> {
        let frame = walk.frame();
        let path = walk.path();
        let old = frame.workspace_dir.as_ref().map(|workspace_dir| workspace_dir.attributes()).transpose()?;
        let mut new = frame.attributes()?;
        if old.as_ref() == Some(&new) {
            return Ok(false);
        }
        if let Some((conflicts, old)) = self.conflicts.as_mut().zip(old.as_ref()) {
            let copied = history.filter(|_| frame.hidden_since.is_none());
            conflicts.check_attributes(path, old, copied.map_or(Time::MIN, |history| history.changed_itself));
        }
        if old.is_some() {
            self.count(path, ChangeKind::Modified);
        }
        PrivilegeFilter { privileged: self.options.privileged, path, report: self.report }.xattrs(&mut new);
        self.additions.push(Step::SetAttributes { old, new });
        Ok(true)
    }
}
