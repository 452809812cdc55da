//! Carries out a plan. Each directory is opened from its parent without following links, so the
//! pass cannot be led out of the workspace.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, mkdirat, renameat};
use rustix::io::Errno;

use super::CommitReport;
use super::copy::Filter;
use super::detach::Renames;
use super::plan::Step;
use super::stage::Stage;
use crate::Context;
use crate::layer::directory::{Directory, Need};
use crate::layer::ledger::Ledger;
use crate::layer::meta;
use crate::layer::tree;

pub fn apply(
    workspace: Directory,

    stage: Stage,
    steps: &[Step],
    renames: Renames,
    previous: &Ledger,
    report: &mut CommitReport,
) -> io::Result<()> {
    let spares = set_aside(&workspace, &stage.directory, renames)
        .step("move the renamed directories; committing again is safe")?;
    let mut pass =
        Pass { stack: vec![workspace], path: PathBuf::new(), stage: Some(stage), spares, previous, report };
    for (index, step) in steps.iter().enumerate() {
        pass.take(index, step).step(format_args!(
            "finish the commit in {:?}; committing again is safe",
            Path::new(".").join(&pass.path)
        ))?;
    }
    Ok(())
}

struct Pass<'a> {
    /// Dropped before `stack`, whose root may hold the permission to remove it.
    stage: Option<Stage>,
    stack: Vec<Directory>,
    path: PathBuf,
    spares: HashMap<PathBuf, OsString>,

    previous: &'a Ledger,
    report: &'a mut CommitReport,
}

impl Pass<'_> {
    fn stage(&self) -> &Directory {
        &self.stage.as_ref().expect("the stage goes with the last step").directory
    }

    fn make_directory(&self, parent: &Directory, name: &OsStr) -> io::Result<Directory> {
        tree::remove(parent, name, |_, meta| meta.is_dir())?;
        let made = match self.spares.get(&self.path.join(name)) {
            Some(spare) => renameat(self.stage(), spare, parent, name),
            None => mkdirat(parent, name, Mode::RWXU),
        };
        match made {
            Ok(()) | Err(Errno::EXIST) => parent.existing_child(name, Need::Write),
            Err(errno) => Err(errno.into()),
        }
    }

    fn take(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let here = self.stack.last().expect("the root is left last");
        match step {
            Step::Enter(name) => {
                let directory =
                    here.child(name, Need::Write)?.map_or_else(|| self.make_directory(here, name), Ok)?;
                self.stack.push(directory);
                self.path.push(name);
            }
            Step::Put(name, _) => {
                let rename = || renameat(self.stage(), Stage::name_of(index), here, name);
                match rename() {
                    Err(Errno::ISDIR) => {
                        tree::remove(here, name, |_, _| false).and_then(|()| Ok(rename()?))?
                    }
                    outcome => outcome?,
                }
            }
            Step::Remove(name, sight) => {
                tree::remove(here, name, |below, meta| {
                    sight.missed(self.previous, &self.path.join(below), meta)
                })?;
            }
            Step::Leave { attributes, times } => {
                let mut directory = self.stack.pop().expect("the root is left last");

                if self.stack.is_empty() {
                    self.stage = None;
                }
                if let Some(attributes) = attributes {
                    let unsupported = directory.set_attributes(attributes)?;
                    Filter { privileged: true, path: &self.path, report: self.report }
                        .note_xattrs(unsupported);
                }
                // Only its owner may set a directory's times, and they are not worth failing for.
                let _ = meta::set_times(&directory, times);
                self.path.pop();
            }
        }
        Ok(())
    }
}

/// Takes the renamed directories into the stage, emptied, and returns them by their new paths.
///
/// They are reused because a process in the session may stand in one. The overlay then keeps
/// reading that very directory, and would list nothing at all once it was removed.
fn set_aside(
    workspace: &Directory,
    stage: &Directory,
    renames: Renames,
) -> io::Result<HashMap<PathBuf, OsString>> {
    let mut spares = HashMap::new();
    // Children first.
    for (index, (old, new)) in renames.into_iter().rev().enumerate() {
        let (Some(parent), Some(name)) = (old.parent(), old.file_name()) else { continue };
        let spare = OsString::from(format!("directory-{index}"));
        if let Some(parent) = workspace.child(Path::new(".").join(parent), Need::Write)?
            && parent.stat(name)?.is_some_and(|meta| meta.is_dir())
        {
            renameat(&parent, name, stage, &spare)?;
            let directory = stage.existing_child(&spare, Need::Write)?;
            directory
                .entries()?
                .iter()
                .try_for_each(|(name, _)| tree::remove(&directory, name, |_, _| false))?;
            spares.insert(new, spare);
        }
    }
    Ok(spares)
}
