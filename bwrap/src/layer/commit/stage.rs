//! Copies a commit's files into a hidden directory in the workspace. A full disk shows here, while
//! the workspace is still whole.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, linkat, mkdirat, syncfs};

use super::CommitReport;
use super::copy::{Filter, copy};
use super::plan::Step;
use crate::Context;
use crate::layer::directory::{Directory, Need};
use crate::layer::tree;

/// Up to this many files are flushed one by one. More are cheaper to flush with their filesystem.
const FEW_FILES: usize = 128;

/// Holds the file of each `Put` under the step's index. It is removed when dropped.
pub struct Stage {
    workspace: Directory,
    name: OsString,
    pub directory: Directory,
}

impl Stage {
    pub fn fill(
        workspace: Directory,
        upper: Directory,
        steps: &[Step],
        privileged: bool,
        report: &mut CommitReport,
    ) -> io::Result<Self> {
        let name: OsString = format!(".execd-commit-{:016x}", RandomState::new().hash_one(())).into();
        mkdirat(&workspace, &name, Mode::RWXU).step("write to the workspace")?;
        let stage = Self { directory: workspace.existing_child(&name, Need::Write)?, workspace, name };

        let (mut stack, mut path) = (vec![upper], PathBuf::new());
        let mut first_names: HashMap<u64, OsString> = HashMap::new();
        let mut unflushed: Vec<File> = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let here = stack.last().expect("the root is left last");
            match step {
                Step::Enter(name) => {
                    stack.push(here.existing_child(name, Need::Read)?);
                    path.push(name);
                }
                Step::Put(name, meta) => {
                    let (staged, path) = (Self::name_of(index), path.join(name));
                    if let Some(first) = first_names.get(&meta.inode) {
                        linkat(&stage.directory, first, &stage.directory, &staged, AtFlags::empty())
                            .step(format_args!("link {path:?}"))?;
                        continue;
                    }
                    let filter = Filter { privileged, path: &path, report };
                    let file = copy(here, name, meta, &stage.directory, &staged, filter)
                        .step(format_args!("copy {path:?}"))?;
                    unflushed.extend(file.filter(|_| unflushed.len() <= FEW_FILES));
                    if meta.links > 1 {
                        first_names.insert(meta.inode, staged);
                    }
                }
                Step::Remove(..) => {}
                Step::Leave { .. } => {
                    stack.pop();
                    path.pop();
                }
            }
        }
        // Or a power cut could leave an empty file where the old one was.
        if unflushed.len() > FEW_FILES {
            syncfs(&stage.directory).map_err(Into::into)
        } else {
            unflushed.iter().try_for_each(File::sync_all)
        }
        .step("flush the new files")?;
        Ok(stage)
    }

    pub fn name_of(step_index: usize) -> OsString {
        step_index.to_string().into()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Err(error) = tree::remove(&self.workspace, &self.name, |_, _| false) {
            tracing::warn!(%error, name = ?self.name, "cannot remove a commit's staging directory");
        }
    }
}
