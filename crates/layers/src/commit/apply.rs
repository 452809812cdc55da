//! Carries out a plan. Each directory is opened from its parent without following links, so the
//! commit cannot be led out of the workspace. Nothing is destroyed: what it removes is moved
//! to the staging directory.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::{Meta, set_times};
use rustix::fs::{AtFlags, Mode, RenameFlags, linkat, mkdirat, renameat, renameat_with, unlinkat};
use rustix::io::Errno;

use super::CommitReport;
use super::journal::CommitTarget;
use super::privilege::PrivilegeFilter;
use super::step::{StageSlot, Step};
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::fingerprint::Fingerprint;
use crate::flush::Flush;

/// `top` is the path of the target from the workspace. If `strict`, a file that has changed since the plan is a conflict.
pub fn apply(
    target: &CommitTarget,
    top: &Path,
    steps: &[Step],
    strict: bool,
    report: &mut CommitReport,
) -> Result<(), LayerError> {
    if steps.is_empty() {
        return Ok(());
    }
    let workspace = target.open()?;
    let stage = workspace.existing_child(&target.stage_name(), Need::Write)?;
    let mut applier =
        Applier { stage, stack: vec![workspace], path: top.into(), flush: Flush::default(), report };
    for step in steps {
        if let Some(name) = applier.find_change_since_plan(step)?.filter(|_| strict) {
            return Err(LayerError::Conflict { count: 1, paths: vec![applier.path.join(name)] });
        }
        applier.take(step).context(format_args!("commit in {:?}", Path::new(".").join(&applier.path)))?;
    }
    applier.flush.add(&applier.stack[0])?;
    Ok(applier.flush.finish().context("flush the workspace")?)
}

struct Applier<'a> {
    stage: Directory,
    stack: Vec<Directory>,
    path: PathBuf,
    flush: Flush,
    report: &'a mut CommitReport,
}

impl Applier<'_> {
    fn here(&self) -> &Directory {
        self.stack.last().expect("the root is never left")
    }

    /// The step's name, if what is there is not what the plan saw.
    fn find_change_since_plan<'s>(&self, step: &'s Step) -> io::Result<Option<&'s OsStr>> {
        let (name, expected) = match step {
            Step::Take { name, old, .. } => (name, Some(*old)),
            Step::Put { name, old, .. } => (name, *old),
            _ => return Ok(None),
        };
        Ok((self.here().stat(name)?.as_ref().map(Fingerprint::from) != expected).then_some(name))
    }

    fn take(&mut self, step: &Step) -> io::Result<()> {
        let here = self.here();
        let stage = &self.stage;
        match step {
            Step::Enter(name, _) => {
                self.stack.push(here.existing_child(name, Need::Write)?);
                self.path.push(name);
            }
            Step::Leave(_) => {
                self.flush.add(self.stack.pop().expect("each leave follows an enter"))?;
                self.path.pop();
            }
            Step::Take { name, slot, .. } => {
                if here.stat(name)?.is_some_and(|meta| !meta.is_dir()) {
                    renameat(here, name, stage, slot.name())?;
                }
            }
            Step::TakeDirectory { name, slot, .. } => {
                move_empty_directory(here, name, stage, &slot.name())?;
            }
            Step::Put { name, slot, .. } => self.put(name, *slot, here.stat(name)?)?,
            Step::PutDirectory { name, slot } => {
                // Someone else may just have made it.
                if !here.stat(name)?.is_some_and(|meta| meta.is_dir()) {
                    move_empty_directory(stage, &slot.name(), here, name)?;
                }
            }
            Step::SetAttributes { new, .. } => {
                let unsupported =
                    self.stack.last_mut().expect("the root is never left").set_attributes(new)?;
                PrivilegeFilter { privileged: true, path: &self.path, report: self.report }
                    .note_xattrs(unsupported);
            }
            // Only its owner may set a directory's times, and they are not worth failing for.
            Step::SetTimes(times) => {
                let _ = set_times(here, *times);
            }
        }
        Ok(())
    }

    fn put(&self, name: &OsStr, slot: StageSlot, old: Option<Meta>) -> io::Result<()> {
        let here = self.here();
        let stage = &self.stage;
        let flags = match old {
            None => RenameFlags::NOREPLACE,
            Some(old) if old.is_dir() => {
                return Err(io::Error::other(format!("{name:?} is a directory that is not empty")));
            }
            Some(_) => RenameFlags::EXCHANGE,
        };
        match renameat_with(stage, slot.name(), here, name, flags) {
            // Network filesystems know no flags.
            Err(Errno::INVAL | Errno::NOSYS) => {
                if flags == RenameFlags::EXCHANGE {
                    linkat(here, name, stage, slot.spare_name(), AtFlags::empty())
                        .or_else(|_| renameat(here, name, stage, slot.spare_name()))?;
                }
                Ok(renameat(stage, slot.name(), here, name)?)
            }
            outcome => Ok(outcome?),
        }
    }
}

/// Returns false, having done nothing, unless there is an empty directory at `name`.
pub fn move_empty_directory(
    from: &Directory,
    name: &OsStr,
    to: &Directory,
    to_name: &OsStr,
) -> io::Result<bool> {
    // Moving a directory takes the right to write to it.
    let Some(directory) = from.child(name, Need::Write)? else { return Ok(false) };
    if !directory.is_empty()? {
        return Ok(false);
    }
    match renameat(from, name, to, to_name) {
        // A workspace that is itself on an overlay.
        Err(Errno::XDEV) => match mkdirat(to, to_name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => unlinkat(from, name, AtFlags::REMOVEDIR)?,
            Err(errno) => return Err(errno.into()),
        },
        outcome => outcome?,
    }
    Ok(true)
}
