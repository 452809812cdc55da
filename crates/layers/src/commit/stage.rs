//! Copies a commit's files into a hidden directory in the workspace. A full disk shows here, while
//! the workspace is still whole.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;

use execd_sys::IoContext;
use execd_sys::fs::stat;
use rustix::fs::{AtFlags, Mode, linkat, mkdirat};

use super::journal::CommitTarget;
use super::plan::Plan;
use super::privilege::PrivilegeFilter;
use super::step::Step;
use super::{CommitPart, CommitReport};
use crate::copy::copy_with;
use crate::directory::Need;
use crate::error::LayerError;
use crate::flush::Flush;
use crate::walk::{Visit, Walk};

/// Fills the slot of each `Put` and `PutDirectory`, and notes in each `Put` what it holds.
pub fn fill(
    target: &CommitTarget,
    part: &CommitPart,
    plan: &mut Plan,
    privileged: bool,
    report: &mut CommitReport,
) -> Result<(), LayerError> {
    if !target.has_steps {
        return Ok(());
    }
    let workspace = target.open()?;
    let mut flush = Flush::default();
    mkdirat(&workspace, target.stage_name(), Mode::RWXU).context("write to the workspace")?;
    let stage = workspace.existing_child(&target.stage_name(), Need::Write)?;

    let mut walk = Walk::new(part.layer, part.context.protected)?.within(&plan.selection);
    let mut wanted = std::mem::take(&mut plan.files).into_iter().peekable();
    let mut first_names: HashMap<(usize, u64), OsString> = HashMap::new();
    while wanted.peek().is_some() {
        let visit = walk.next()?.ok_or_else(|| io::Error::other("the layer changed during the commit"))?;
        let Visit::Leaf(leaf) = visit else { continue };
        let path = walk.path().join(&leaf.name);
        let Some((_, slot)) = wanted.next_if(|(wanted, _)| *wanted == path) else { continue };
        if let Some(first) = leaf.link_key().and_then(|key| first_names.get(&key)) {
            linkat(&stage, first, &stage, slot.name(), AtFlags::empty())
                .context(format_args!("link {path:?}"))?;
            continue;
        }
        let filter = PrivilegeFilter { privileged, path: &path, report };
        let file = copy_with(&leaf, &stage, &slot.name(), |file, attributes| filter.apply(file, attributes))
            .context(format_args!("copy {path:?}"))?;
        file.map_or(Ok(()), |file| flush.add(file))?;
        first_names.extend(leaf.link_key().map(|key| (key, slot.name())));
    }
    for step in &mut plan.steps {
        match step {
            Step::Put { slot, new, .. } => {
                *new = Some((&stat(&stage, slot.name()).map_err(io::Error::from)?).into())
            }
            Step::PutDirectory { slot, .. } => {
                mkdirat(&stage, slot.name(), Mode::RWXU).context("make a directory")?
            }
            _ => {}
        }
    }
    // Without a flush, a power cut could leave an empty file where the old one was.
    flush.add(&stage)?;
    flush.add(&workspace)?;
    Ok(flush.finish().context("flush the new files")?)
}
