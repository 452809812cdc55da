//! Takes a plan's steps back, last first. The files show which steps were done. Whatever someone
//! has made or edited since stays as it is.

use std::io;

use execd_sys::fs::set_times;
use rustix::fs::{AtFlags, Mode, mkdirat, renameat, unlinkat};

use super::apply::move_empty_directory;
use super::step::Step;
use crate::attributes::Attributes;
use crate::directory::{Directory, Need};
use crate::fingerprint::Fingerprint;
use crate::flush::Flush;

struct UndoDirectory {
    /// Absent if the commit did not get to make it, or is yet to bring it back.
    directory: Option<Directory>,
    was_touched: bool,
}

pub fn undo(workspace: Directory, stage: &Directory, steps: &[Step]) -> io::Result<()> {
    let mut stack = vec![UndoDirectory { directory: Some(workspace), was_touched: false }];
    let mut flush = Flush::default();
    for step in steps.iter().rev() {
        let level = stack.last_mut().ok_or_else(|| io::Error::other("the journal is malformed"))?;
        match (step, &mut level.directory) {
            (Step::Leave(name), here) => {
                let directory =
                    here.as_ref().map(|here| here.child(name, Need::Write)).transpose()?.flatten();
                stack.push(UndoDirectory { directory, was_touched: false });
            }
            (Step::Enter(_, times), here) => {
                if let Some(here) = here.as_ref().filter(|_| level.was_touched) {
                    if let Some(times) = times {
                        let _ = set_times(here, *times);
                    }
                    flush.add(here)?;
                }
                stack.pop();
            }
            (step, Some(here)) => level.was_touched |= undo_step(step, here, stage)?,
            (_, None) => {}
        }
    }
    flush.add(stage)?;
    stack.iter().flat_map(|root| &root.directory).try_for_each(|root| flush.add(root))?;
    flush.finish()
}

/// Returns whether the step had been done.
fn undo_step(step: &Step, here: &mut Directory, stage: &Directory) -> io::Result<bool> {
    match step {
        Step::Take { name, slot, .. } => {
            let was_done = stage.stat(&slot.name())?.is_some();
            if was_done && here.stat(name)?.is_none() {
                renameat(stage, slot.name(), &*here, name)?;
            }
            Ok(was_done)
        }
        Step::TakeDirectory { name, slot, reused, attributes, times } => {
            let is_missing = here.stat(name)?.is_none();
            if is_missing && !move_empty_directory(stage, &slot.name(), here, name)? {
                if !reused {
                    return Ok(false);
                }
                mkdirat(&*here, name, Mode::RWXU)?;
            }
            // Also if it is there: an earlier undo may have been cut off between these.
            if let Some(mut directory) = here.child(name, Need::Write)?
                && (is_missing || *reused && directory.is_empty()?)
            {
                directory.set_attributes(attributes)?;
                let _ = set_times(&directory, *times);
            }
            Ok(is_missing)
        }
        Step::Put { name, slot, new, .. } => {
            let now = here.stat(name)?.as_ref().map(Fingerprint::from);
            let is_ours = now.is_some() && now == *new;
            let mut holds_old = None;
            for staged_name in [slot.spare_name(), slot.name()] {
                let is_old = stage.stat(&staged_name)?.is_some_and(|meta| Some((&meta).into()) != *new);
                holds_old = holds_old.or(is_old.then_some(staged_name));
            }
            match holds_old {
                Some(staged_name) if is_ours || now.is_none() && staged_name == slot.spare_name() => {
                    renameat(stage, staged_name, &*here, name)?;
                }
                None if is_ours => unlinkat(&*here, name, AtFlags::empty())?,
                _ => return Ok(false),
            }
            Ok(true)
        }
        Step::PutDirectory { name, slot } => {
            Ok(stage.stat(&slot.name())?.is_none() && move_empty_directory(here, name, stage, &slot.name())?)
        }
        Step::SetAttributes { old: Some(old), new } => {
            // They are set one by one, so a cut-off step leaves some of each.
            let now = here.attributes()?;
            let ids = |of: &Attributes| [of.mode, of.uid, of.gid];
            let is_ours = (0..3).all(|index| [ids(old)[index], ids(new)[index]].contains(&ids(&now)[index]));
            Ok(is_ours && now != *old && here.set_attributes(old).map(|_| true)?)
        }
        Step::SetTimes(times) => Ok(here.meta()?.mtime == times.mtime),
        Step::SetAttributes { old: None, .. } | Step::Enter(..) | Step::Leave(_) => Ok(false),
    }
}
