//! Decides what a commit will do, without changing anything.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_sys::IoContext;
use execd_sys::fs::Time;
use rustix::fs::FileType;

use super::conflict::Conflicts;
use super::directories::OpenDirectory;
use super::effects::Effects;
use super::foreign::Move;
use super::git::Repositories;
use super::step::{StageSlot, Step};
use super::visibility::HiddenAt;
use super::{CommitOptions, CommitPart, CommitReport, Strategy};
use crate::compare::ChangeKind;
use crate::copy::{digest, same_content};
use crate::error::{LayerError, NameBudget};
use crate::frame::Leaf;
use crate::ledger::{LeafStamp, Ledger, Stamp};
use crate::origin::LayerOrigin;
use crate::rename::Renames;
use crate::selection::{Scope, Selection};
use crate::walk::{Visit, Walk};

pub struct Plan {
    pub selection: Rc<Selection>,
    pub steps: Vec<Step>,
    /// The path of each file to stage, in the order of the walk.
    pub files: Vec<(PathBuf, StageSlot)>,
    /// What the ledger says once the steps are done.
    pub ledger: Ledger,
    pub effects: Effects,
    /// Whether it leaves nothing for a later commit.
    pub is_whole: bool,
    pub conflicts: BTreeSet<PathBuf>,
}

pub fn plan(
    part: &CommitPart,
    selection: Rc<Selection>,
    options: &CommitOptions,
    previous: &Ledger,
    renames: &Renames,
    report: &mut CommitReport,
) -> Result<Plan, LayerError> {
    let origin = &*part.layer.origin;
    let only_adds = options.strategy == Strategy::SkipExisting;
    let is_whole =
        !only_adds && selection.filtered().is_none() && selection.scope("".as_ref()) == Scope::Inside;
    let mut ledger = if is_whole { previous.without_stamps() } else { previous.clone() };
    ledger.retain(|path, _| only_adds || selection.scope(path) != Scope::Inside);
    let mut planner = Planner {
        origin,
        options,
        previous,
        renames,
        relinked: relinked_files(part, &selection, previous)?,
        selection,
        counted: HashSet::new(),
        conflicts: (options.strategy == Strategy::FailOnConflict)
            .then(|| Conflicts::new(previous, options.began, origin.markers)),
        report,
        removals: Vec::new(),
        additions: Vec::new(),
        files: Vec::new(),
        ledger,
        effects: Effects::default(),
        moves: Vec::new(),
        slots: 0,
        taken_directories: Vec::new(),
        new_directories: HashMap::new(),
        open: Vec::new(),
    };
    let mut walk = Walk::new(part.layer, part.context.protected)?.within(&planner.selection);
    let mut names = NameBudget::default();
    while let Some(visit) = walk.next()? {
        match &visit {
            Visit::Leaf(Leaf { name, .. }) | Visit::Deleted(name, _) => names.spend(walk.path(), name)?,
            Visit::Enter => names.spend(walk.path(), "".as_ref())?,
            Visit::Leave => {}
        }
        match visit {
            Visit::Enter => planner.enter(&mut walk)?,
            Visit::Leaf(leaf) => planner.leaf(&walk, &leaf)?,
            Visit::Deleted(name, covered_since) => {
                let path = walk.path().join(&name);
                if let Some(conflicts) = &mut planner.conflicts {
                    conflicts.note_deletion(walk.frame(), &name)?;
                }
                let stamp = match previous.get(&path) {
                    Some(done @ Stamp::Deleted(_)) => done.clone(),
                    _ => {
                        planner.delete(&walk, &name, covered_since.max(planner.fresh_at(&path)))?;
                        Stamp::Deleted(walk.frame().existing(&name)?.is_some())
                    }
                };
                if !only_adds && planner.selection.scope(&path) == Scope::Inside {
                    planner.ledger.insert(&path, stamp);
                }
            }
            Visit::Leave => planner.leave(&walk)?,
        }
    }
    if planner.conflicts.is_some() {
        let found = planner.repository_conflicts(&part.layer.origin.lower.open()?);
        for path in found.context("read a repository's refs")? {
            planner.conflicts.iter_mut().for_each(|conflicts| conflicts.add(&path));
        }
    }
    Ok(planner.finish(is_whole))
}

/// The files with several names of which one is new since the last commit. All of their names are
/// put again, so that they stay one file.
fn relinked_files(
    part: &CommitPart,
    selection: &Rc<Selection>,
    previous: &Ledger,
) -> Result<HashSet<(usize, u64)>, LayerError> {
    let mut files = HashSet::new();
    if previous.has_stamps() {
        let mut walk = Walk::new(part.layer, part.context.protected)?.within(selection);
        while let Some(visit) = walk.next()? {
            if let Visit::Leaf(leaf) = visit
                && let Some(key) = leaf.link_key()
                && previous.leaf(&walk.path().join(&leaf.name)).is_none_or(|old| old.inode != leaf.meta.inode)
            {
                files.insert(key);
            }
        }
    }
    Ok(files)
}

pub struct Planner<'a> {
    pub origin: &'a LayerOrigin,
    pub options: &'a CommitOptions,
    /// The ledger before this commit.
    pub previous: &'a Ledger,
    pub renames: &'a Renames,
    pub selection: Rc<Selection>,
    /// The paths that a filtered commit has counted.
    counted: HashSet<PathBuf>,
    relinked: HashSet<(usize, u64)>,
    /// Present only under `Strategy::FailOnConflict`.
    pub conflicts: Option<Conflicts<'a>>,
    pub report: &'a mut CommitReport,
    pub removals: Vec<Step>,
    pub additions: Vec<Step>,
    files: Vec<(PathBuf, StageSlot)>,
    /// The ledger after this commit.
    pub ledger: Ledger,
    pub effects: Effects,
    /// The moved directories above the path that was looked at last, outermost first.
    pub moves: Vec<Move>,
    slots: usize,
    /// The new path of each renamed directory, and the index of the step in `removals` that takes the old
    /// one.
    pub taken_directories: Vec<(&'a PathBuf, usize)>,
    pub new_directories: HashMap<PathBuf, StageSlot>,
    /// The directories that the walk is in, outermost first.
    pub open: Vec<OpenDirectory>,
}

impl Planner<'_> {
    pub fn new_slot(&mut self) -> StageSlot {
        self.slots += 1;
        StageSlot(self.slots)
    }

    pub fn fresh_at(&self, path: &Path) -> Time {
        self.previous.fresh_at(path, self.options.began)
    }

    pub fn only_adds(&self) -> bool {
        self.options.strategy == Strategy::SkipExisting
    }

    /// Counts a change at `path`. A filtered commit counts each path once, as the list of changes gives it.
    pub fn count(&mut self, path: &Path, change: ChangeKind) {
        let change = match self.selection.filtered() {
            None => Some(change),
            Some(_) if self.counted.insert(path.into()) => {
                self.selection.difference(path).and_then(|chosen| chosen.change)
            }
            Some(_) => None,
        };
        match change {
            Some(ChangeKind::Added) => self.report.added += 1,
            Some(ChangeKind::Modified) => self.report.modified += 1,
            Some(ChangeKind::Deleted) => self.report.deleted += 1,
            None => {}
        }
    }

    /// A renamed directory is reused at its new path, because a process in the session may have it open.
    /// The overlay then keeps reading that very directory, and would list nothing once it was removed.
    fn finish(mut self, is_whole: bool) -> Plan {
        for (new, index) in self.taken_directories {
            if let (Some(new), Step::TakeDirectory { slot, reused, .. }) =
                (self.new_directories.get(new), &mut self.removals[index])
            {
                (*slot, *reused) = (*new, true);
            }
        }
        self.removals.append(&mut self.additions);
        let conflicts = self.conflicts.map(Conflicts::finish).unwrap_or_default();
        Plan {
            selection: self.selection,
            steps: self.removals,
            files: self.files,
            ledger: self.ledger,
            effects: self.effects,
            is_whole,
            conflicts,
        }
    }

    fn leaf(&mut self, walk: &Walk, leaf: &Leaf) -> Result<(), LayerError> {
        let Leaf { name, meta, .. } = leaf;
        let path = walk.path().join(&leaf.name);
        match self.selection.scope(&path) {
            Scope::Inside => {}
            Scope::Above => return self.delete(walk, name, Time::MAX),
            Scope::Outside => return Ok(()),
        }
        let old = self.previous.leaf(&path).filter(|old| old.mtime == meta.mtime);
        // A write through a shared mapping need not touch any time, and a link or a rename touches the
        // ctime without a write. So where there is doubt, the content decides.
        let digest = match old {
            Some(old)
                if (old.inode, old.ctime) == (meta.inode, meta.ctime)
                    && !self.previous.had_writers
                    && !meta.has_coarse_times() =>
            {
                old.digest
            }
            _ => digest(&leaf.parent.directory, name, meta).context(format_args!("read {path:?}"))?,
        };
        let is_relinked = leaf.link_key().is_some_and(|key| self.relinked.contains(&key));
        let committed = old.filter(|old| old.digest == digest && !is_relinked);
        let existing = if committed.is_some() { None } else { walk.frame().existing(name)? };
        if committed.is_none() && self.is_unchanged_index(walk.frame(), &path, leaf)? {
            if let Some(old) = self.previous.leaf(&path) {
                self.ledger.insert(&path, Stamp::Leaf(old.clone()));
            }
            return Ok(());
        }
        if existing.is_some() && self.only_adds() {
            self.report.skipped += 1;
            return Ok(());
        }
        let inode = meta.inode;
        let mtime = meta.mtime;
        let ctime = meta.ctime;
        let put_at = committed.map_or(Time::MAX, |old| old.put_at);
        self.ledger.insert(&path, Stamp::Leaf(LeafStamp { inode, mtime, ctime, digest, put_at }));
        if committed.is_some() {
            return Ok(());
        }
        let unwanted = match meta.kind {
            FileType::Socket => Some("socket"),
            FileType::CharacterDevice | FileType::BlockDevice if !self.options.privileged => {
                Some("device node")
            }
            _ => None,
        };
        if let Some(what) = unwanted {
            self.report.skipped += 1;
            self.report.note_drop(&path, what);
            let replaced_something = existing.is_some_and(|old| old.kind != meta.kind);
            return if replaced_something { self.delete(walk, name, Time::MAX) } else { Ok(()) };
        }
        walk.check_unprotected(&path)?;
        let foreign = match existing.as_ref().zip(walk.frame().workspace_dir.as_deref()) {
            Some((old, parent)) if !old.is_dir() => self.note_displaced(parent, name, &path, old)?,
            _ => Time::MIN,
        };
        let replaced = existing.as_ref().zip(walk.frame().workspace_dir.as_deref());
        let has_same_content =
            replaced.is_some_and(|(old, parent)| same_content(leaf, parent, old).unwrap_or(false));
        // Git often rewrites a ref as it was.
        if Repositories::may_be_ref(&path) && !has_same_content {
            self.effects.repositories.note_write(&path);
        }
        let removed = if self.conflicts.is_some() { self.foreign_removal(&path) } else { Time::MIN };
        let parent = self.open.last().expect("a file lies in a directory");
        if let Some(conflicts) = &mut self.conflicts {
            match &existing {
                Some(old) => conflicts.check_replacement(walk.frame(), &path, leaf, old, foreign)?,
                None => conflicts.check_addition(walk, &path, leaf, parent, removed)?,
            }
        }
        match &existing {
            // The workspace gets its times, but the list of changes does not have it.
            Some(old) if has_same_content && old.has_mode_and_owner_of(meta) => {}
            Some(_) => self.count(&path, ChangeKind::Modified),
            None => self.count(&path, ChangeKind::Added),
        }
        if existing.as_ref().is_some_and(|old| old.is_dir()) {
            self.selection.check_removable(&path)?;
            self.take_tree(walk, name, HiddenAt(Time::MAX))?;
        }
        let slot = self.new_slot();
        let old = existing.as_ref().filter(|old| !old.is_dir()).map(Into::into);
        self.additions.push(Step::Put { name: name.clone(), slot, old, new: None });
        self.effects.puts.push((path.clone(), foreign, digest));
        self.files.push((path, slot));
        Ok(())
    }
}
