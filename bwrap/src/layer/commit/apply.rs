//! Carries out a plan. Each directory is opened from its parent without following links, so the
//! pass cannot be led out of the workspace.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, mkdirat, renameat};
use rustix::io::Errno;

use super::CommitReport;
use super::copy::Filter;
use super::plan::{Step, was_never_seen};
use super::stage::Stage;
use crate::Context;
use crate::layer::directory::{Directory, Need};
use crate::layer::ledger::Ledger;
use crate::layer::meta::{self, Meta};
use crate::layer::tree;

/// `before` is the workspace's root as it was before staging touched its times.
pub fn apply(
    workspace: Directory,
    before: &Meta,
    stage: Stage,
    steps: &[Step],
    previous: &Ledger,
    report: &mut CommitReport,
) -> io::Result<()> {
    let mut pass =
        Pass { stack: vec![workspace], path: PathBuf::new(), stage: Some(stage), before, previous, report };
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
    before: &'a Meta,
    previous: &'a Ledger,
    report: &'a mut CommitReport,
}

impl Pass<'_> {
    fn take(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let here = self.stack.last().expect("the root is left last");
        match step {
            Step::Enter(name) => {
                let directory =
                    here.child(name, Need::Write)?.map_or_else(|| replace_with_directory(here, name), Ok)?;
                self.stack.push(directory);
                self.path.push(name);
            }
            Step::Put(name, _) => {
                let stage = &self.stage.as_ref().expect("the stage goes with the last step").directory;
                let rename = || renameat(stage, Stage::name_of(index), here, name);
                match rename() {
                    Err(Errno::ISDIR) => {
                        tree::remove(here, name, |_, _| false).and_then(|()| Ok(rename()?))?
                    }
                    outcome => outcome?,
                }
            }
            Step::Remove { name, hidden_since } => {
                tree::remove(here, name, |below, meta| {
                    was_never_seen(self.previous, &self.path.join(below), meta, *hidden_since)
                })?;
            }
            Step::Leave { attributes, times } => {
                let mut directory = self.stack.pop().expect("the root is left last");
                let mut times = times.as_ref();
                if self.stack.is_empty() {
                    self.stage = None;
                    times = times.or(Some(self.before));
                }
                if let Some(attributes) = attributes {
                    let unsupported = directory.set_attributes(attributes)?;
                    Filter { privileged: true, path: &self.path, report: self.report }
                        .note_xattrs(unsupported);
                }
                // Only its owner may set a directory's times, and they are not worth failing for.
                let _ = times.map(|times| meta::set_times(&directory, times));
                self.path.pop();
            }
        }
        Ok(())
    }
}

fn replace_with_directory(parent: &Directory, name: &OsStr) -> io::Result<Directory> {
    tree::remove(parent, name, |_, meta| meta.is_dir())?;
    match mkdirat(parent, name, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => parent.existing_child(name, Need::Write),
        Err(errno) => Err(errno.into()),
    }
}
