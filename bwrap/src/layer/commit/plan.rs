//! Decides what a commit will do, without changing anything.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;

use rustix::fs::FileType;

use super::copy::{Filter, digest};
use super::sight::Sight;
use super::{CommitOptions, CommitReport};
use crate::Context;
use crate::layer::ledger::{DirectoryStamp, LeafStamp, Ledger, Stamp};
use crate::layer::meta::{Attributes, Meta, Time};
use crate::layer::walk::{Leaf, Visit, Walk};
use crate::layer::{Layer, LayerError};

/// One move in a depth-first pass over the workspace. The root has a `Leave` but no `Enter`.
pub enum Step {
    /// Go into this directory, making it first if need be.
    Enter(OsString),
    /// Put the layer's entry of this name in place.
    Put(OsString, Meta),
    /// Remove this entry, sparing what the session did not see in it.
    Remove(OsString, Sight),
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
    let fresh_at =
        previous.committed_at.max(Some(options.began.into())).max(layer.open_upper()?.meta()?.born);
    let fresh_at = fresh_at.expect("one of the three is always known");
    let mut planner =
        Planner { layer, options, previous, relinked, fresh_at, report, plan, open: Vec::new() };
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
    if previous.committed_at.is_some() {
        let mut walk = Walk::new(layer, options.protected)?;
        while let Some(visit) = walk.next()? {
            if let Visit::Leaf(Leaf { name, meta, .. }) = visit
                && meta.links > 1
                && previous.leaf(&walk.path().join(name)).is_none_or(|old| old.inode != meta.inode)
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
    /// When the session's view of the workspace was last known to be up to date.
    fresh_at: Time,
    report: &'a mut CommitReport,
    plan: Plan,
    open: Vec<Entered>,
}

struct Entered {
    steps_before: usize,
    stamp: DirectoryStamp,
    /// If it replaces the workspace's directory: until when the session saw that one.
    seen_until: Option<Time>,
}

impl Planner<'_> {
    fn enter(&mut self, walk: &Walk) -> Result<(), LayerError> {
        let frame = walk.frame();
        let hidden = frame.hidden_names()?;
        let stamp = DirectoryStamp {
            identity: (frame.meta.inode, frame.meta.born),
            attributes: frame.attributes()?,
            modified: frame.meta.modified,
            replaces: frame.hidden_since.is_some(),
            hid_entries: !hidden.is_empty()
                || self.previous.directory(walk.path()).is_some_and(|old| old.hid_entries),
        };
        let seen_until = frame.hidden_since.map(|since| self.seen_until(walk, since)).transpose()?;
        self.open.push(Entered { steps_before: self.plan.steps.len(), stamp, seen_until });
        if !walk.is_at_root() {
            self.plan.steps.push(Step::Enter(frame.name.clone()));
        }
        hidden.into_iter().try_for_each(|name| self.remove(walk, name, seen_until.unwrap_or(Time::NEVER)))
    }

    /// For a directory that has hidden the workspace's since about `since`.
    fn seen_until(&self, walk: &Walk, since: Time) -> io::Result<Time> {
        let inherited = self.open.last().and_then(|parent| parent.seen_until);
        // It may have been made earlier under another name, but it was not here at the last commit.
        let until = inherited.unwrap_or(since.max(self.fresh_at));
        let Some(target) = walk.frame().target.as_ref().map(|target| target.meta()).transpose()? else {
            return Ok(until);
        };
        // The session may have had "no such directory" cached, and made its own.
        let is_recent = inherited.is_none() && target.born.is_some_and(|born| born > self.fresh_at);
        let was_moved_here = target.changed > until && !target.only_gained_or_lost_entries();
        Ok(if is_recent || was_moved_here || self.previous.was_hidden(walk.path()) {
            Time::ALWAYS
        } else {
            until
        })
    }

    fn leaf(&mut self, walk: &Walk, Leaf { name, meta, .. }: Leaf) -> Result<(), LayerError> {
        let path = walk.path().join(&name);
        let old =
            self.previous.leaf(&path).filter(|old| (old.inode, old.modified) == (meta.inode, meta.modified));
        // A write through a shared mapping need not touch any time, and a link or a rename touches
        // the change time without a write. So where there is doubt, the content decides.
        let digest = match old {
            Some(old) if old.changed == meta.changed && !self.previous.had_writers => old.digest,
            _ => digest(walk.frame().source(true), &name, &meta).step(format_args!("read {path:?}"))?,
        };
        let is_committed =
            old.is_some_and(|old| old.digest == digest) && !self.relinked.contains(&meta.inode);
        let stamp = LeafStamp { inode: meta.inode, modified: meta.modified, changed: meta.changed, digest };
        self.plan.ledger.insert(&path, Stamp::Leaf(stamp));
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

    fn remove(&mut self, walk: &Walk, name: OsString, seen_until: Time) -> Result<(), LayerError> {
        let path = walk.path().join(&name);
        let Some(meta) = existing(walk, &name)? else { return Ok(()) };
        let until = if self.previous.was_hidden(&path) { Time::ALWAYS } else { seen_until };
        if (Sight { until, now: Time::NEVER }).missed(self.previous, &path, &meta) {
            // Once is enough to say so.
            self.report.skipped += u64::from(!self.previous.was_hidden(walk.path()));
            return Ok(());
        }
        walk.check_unprotected(&path)?;
        self.report.deleted += 1;
        self.plan.steps.push(Step::Remove(name, Sight { until, now: Time::last_tick() }));
        Ok(())
    }

    fn leave(&mut self, walk: &Walk) -> Result<(), LayerError> {
        let (frame, path, origin) = (walk.frame(), walk.path(), &self.layer.origin);
        let Entered { steps_before, stamp, .. } = self.open.pop().expect("each leave follows an enter");
        let has_steps = self.plan.steps.len() > steps_before + usize::from(!walk.is_at_root());
        let (same_attributes, same_times) = match self.previous.directory(path) {
            Some(old) if old.identity == stamp.identity => {
                (old.attributes == stamp.attributes, old.modified == stamp.modified)
            }
            None if walk.is_at_root() => {
                (origin.root == stamp.attributes, origin.root_modified == stamp.modified)
            }
            // The session only passed through it, and someone else has removed it since.
            _ if frame.target.is_none() && !stamp.replaces => (true, true),
            _ => (self.keeps_its_own_attributes(walk, &stamp)?, false),
        };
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

    /// The overlay copies a directory's attributes when anything in it first changes. If they
    /// differ from the workspace's now, and that one was changed later, they are probably just stale.
    fn keeps_its_own_attributes(&mut self, walk: &Walk, stamp: &DirectoryStamp) -> io::Result<bool> {
        let (frame, copied_at) = (walk.frame(), stamp.identity.1.unwrap_or(Time::NEVER));
        let Some(target) = frame.target.as_ref().filter(|_| !stamp.replaces) else { return Ok(false) };
        let meta = target.meta()?;
        let keeps = meta.changed > copied_at.max(self.fresh_at)
            && !meta.only_gained_or_lost_entries()
            && Attributes::read(target, &meta)? != stamp.attributes;
        if keeps {
            self.report.note_drop(walk.path(), "mode, owner and attributes, as the workspace's are newer");
        }
        Ok(keeps)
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
fn existing(walk: &Walk, name: &OsString) -> io::Result<Option<Meta>> {
    walk.frame().target.as_ref().map_or(Ok(None), |target| target.stat(name))
}
