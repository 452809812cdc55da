//! Decides what a commit will do, without changing anything.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use rustix::fs::FileType;

use super::copy::Filter;
use super::{CommitOptions, CommitReport};
use crate::layer::ledger::{DirectoryStamp, Ledger, Stamp};
use crate::layer::meta::{Attributes, Meta, Time};
use crate::layer::walk::{Leaf, Visit, Walk};
use crate::layer::{Layer, LayerError};

/// One move in a depth-first pass over the workspace. The root has a `Leave` but no `Enter`.
pub enum Step {
    /// Go into this directory, making it first if need be.
    Enter(OsString),
    /// Put the layer's entry of this name in place.
    Put(OsString, Meta),
    /// Remove this entry, sparing what appeared in it while it was out of the session's sight.
    Remove { name: OsString, hidden_since: Time },
    /// Go back up, first giving the directory these attributes and these times.
    Leave { attributes: Option<Attributes>, times: Meta },
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// What the ledger says once the steps are done.
    pub ledger: Ledger,
}

pub fn plan(
    layer: &Layer,
    options: &CommitOptions,
    previous: &Ledger,
    report: &mut CommitReport,
) -> Result<Plan, LayerError> {
    let relinked = relinked_inodes(layer, options, previous)?;
    let plan = Plan { steps: Vec::new(), ledger: Ledger::default() };
    let mut planner = Planner { layer, options, previous, relinked, report, plan, open: Vec::new() };
    let mut walk = Walk::new(layer, options.protected)?;
    while let Some(visit) = walk.next()? {
        match visit {
            Visit::Enter => planner.enter(&walk)?,
            Visit::Leaf(leaf) => planner.leaf(&walk, leaf)?,
            Visit::Deleted(name) => {
                let path = walk.path().join(&name);
                if previous.get(&path) != Some(&Stamp::Deleted) {
                    planner.remove(&walk, name, Time::NEVER)?;
                }
                planner.plan.ledger.insert(&path, Stamp::Deleted);
            }
            Visit::Leave => planner.leave(&walk)?,
        }
    }
    Ok(planner.plan)
}

/// The files with several names of which one is new since the last commit. All of their names are
/// put again, so that they stay one file.
fn relinked_inodes(
    layer: &Layer,
    options: &CommitOptions,
    previous: &Ledger,
) -> Result<HashSet<u64>, LayerError> {
    let mut inodes = HashSet::new();
    if *previous != Ledger::default() {
        let mut walk = Walk::new(layer, options.protected)?;
        while let Some(visit) = walk.next()? {
            if let Visit::Leaf(Leaf { name, meta, .. }) = visit
                && meta.links > 1
                && previous.get(&walk.path().join(name)) != Some(&Stamp::leaf(&meta))
            {
                inodes.insert(meta.inode);
            }
        }
    }
    Ok(inodes)
}

struct Planner<'a> {
    layer: &'a Layer,
    options: &'a CommitOptions<'a>,
    previous: &'a Ledger,
    relinked: HashSet<u64>,
    report: &'a mut CommitReport,
    plan: Plan,
    /// For each directory entered: the number of steps before it, and its stamp.
    open: Vec<(usize, DirectoryStamp)>,
}

impl Planner<'_> {
    fn enter(&mut self, walk: &Walk) -> Result<(), LayerError> {
        let (frame, committed) = (walk.frame(), self.previous.directory(walk.path()));
        let hidden = frame.hidden_names()?;
        let stamp = DirectoryStamp {
            identity: (frame.meta.inode, frame.meta.born),
            attributes: frame.attributes()?,
            modified: frame.meta.modified,
            hidden_since: frame.hidden_since,
            hid_entries: !hidden.is_empty() || committed.is_some_and(|old| old.hid_entries),
        };
        // What it replaced is removed once. After that, only the session's own files are its to remove.
        let cleared =
            committed.is_some_and(|old| old.identity == stamp.identity && old.hidden_since.is_some());
        self.open.push((self.plan.steps.len(), stamp));
        if !walk.is_at_root() {
            self.plan.steps.push(Step::Enter(frame.name.clone()));
        }
        for name in hidden {
            if !cleared || self.previous.has_content(&walk.path().join(&name)) {
                self.remove(walk, name, frame.hidden_since.unwrap_or(Time::NEVER))?;
            }
        }
        Ok(())
    }

    fn leaf(&mut self, walk: &Walk, Leaf { name, meta, .. }: Leaf) -> Result<(), LayerError> {
        let (path, stamp) = (walk.path().join(&name), Stamp::leaf(&meta));
        let is_committed = self.previous.get(&path) == Some(&stamp) && !self.relinked.contains(&meta.inode);
        self.plan.ledger.insert(&path, stamp);
        if is_committed {
            return Ok(());
        }
        let existing = existing(walk, &name)?;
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
            return if existing.is_some_and(|old| old.kind != meta.kind) {
                self.remove(walk, name, Time::NEVER)
            } else {
                Ok(())
            };
        }
        walk.check_unprotected(&path)?;
        *if existing.is_some() { &mut self.report.modified } else { &mut self.report.added } += 1;
        self.plan.steps.push(Step::Put(name, meta));
        Ok(())
    }

    fn remove(&mut self, walk: &Walk, name: OsString, hidden_since: Time) -> Result<(), LayerError> {
        let path = walk.path().join(&name);
        let Some(meta) = existing(walk, &name)? else { return Ok(()) };
        let committed_since = self.previous.directory(&path).and_then(|stamp| stamp.hidden_since);
        let hidden_since = hidden_since.min(committed_since.unwrap_or(Time::NEVER));
        if was_never_seen(self.previous, &path, &meta, hidden_since) {
            self.report.skipped += 1;
            return Ok(());
        }
        walk.check_unprotected(&path)?;
        self.report.deleted += 1;
        self.plan.steps.push(Step::Remove { name, hidden_since });
        Ok(())
    }

    fn leave(&mut self, walk: &Walk) -> Result<(), LayerError> {
        let (frame, path, origin) = (walk.frame(), walk.path(), &self.layer.origin);
        let (steps_before, stamp) = self.open.pop().expect("each leave follows an enter");
        let (same_attributes, same_times) = match self.previous.directory(path) {
            Some(old) if old.identity == stamp.identity => {
                (old.attributes == stamp.attributes, old.modified == stamp.modified)
            }
            None if walk.is_at_root() => {
                (origin.root == stamp.attributes, origin.root_modified == stamp.modified)
            }
            _ => (false, false),
        };
        let has_steps = self.plan.steps.len() > steps_before + usize::from(!walk.is_at_root());
        if has_steps || !same_attributes || !same_times {
            if walk.protected().iter().any(|protected| protected == path) {
                return Err(LayerError::Refused(format!(
                    "the session changed {path:?}, which is now a mount point"
                )));
            }
            let mut attributes =
                (!same_attributes || frame.target.is_none()).then(|| stamp.attributes.clone());
            if let Some(attributes) = &mut attributes {
                self.count_directory(walk, attributes)?;
            }
            // Renaming a file into a directory touches it, though editing the file did not.
            let times = match &frame.target {
                Some(target) if same_times => target.meta()?,
                _ => frame.meta.clone(),
            };
            self.plan.steps.push(Step::Leave { attributes, times });
        } else {
            self.plan.steps.truncate(steps_before);
        }
        self.plan.ledger.insert(path, Stamp::Directory(stamp));
        Ok(())
    }

    fn count_directory(&mut self, walk: &Walk, attributes: &mut Attributes) -> Result<(), LayerError> {
        match &walk.frame().target {
            Some(target) if Attributes::read(target, &target.meta()?)? == *attributes => return Ok(()),
            Some(_) => self.report.modified += 1,
            None => {
                walk.check_unprotected(walk.path())?;
                self.report.added += 1;
            }
        }
        Filter { privileged: self.options.privileged, path: walk.path(), report: self.report }
            .xattrs(attributes);
        Ok(())
    }
}

/// What the workspace has under this name in the walk's directory.
fn existing(walk: &Walk, name: &OsString) -> std::io::Result<Option<Meta>> {
    walk.frame().target.as_ref().map_or(Ok(None), |target| target.stat(name))
}

/// Whether someone else made this entry after the session had lost sight of its directory.
pub fn was_never_seen(previous: &Ledger, path: &Path, meta: &Meta, hidden_since: Time) -> bool {
    meta.born.unwrap_or(meta.changed) > hidden_since && !previous.has_content(path)
}
