//! Copies a commit's files into a hidden directory in the workspace. A full disk shows here, while
//! the workspace is still whole.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::rc::Rc;

use execd_sys::IoContext;
use execd_sys::fs::{Meta, Time, stat};
use rustix::fs::{AtFlags, Mode, linkat, mkdirat};

use super::journal::CommitTarget;
use super::privilege::PrivilegeFilter;
use super::regions::Region;
use super::step::Step;
use super::{CommitOptions, CommitPart, CommitReport, Strategy};
use crate::copy::copy_with;
use crate::directory::Need;
use crate::error::LayerError;
use crate::flush::Flush;
use crate::selection::Selection;
use crate::walk::{Visit, Walk};

const MAX_CLOCK_LAG_SECONDS: i64 = 1;

/// Fills the slot of each `Put` and `PutDirectory`, and notes in each `Put` what it holds.
pub fn fill(
    target: &CommitTarget,
    part: &CommitPart,
    selection: &Rc<Selection>,
    region: &mut Region,
    options: &CommitOptions,
    report: &mut CommitReport,
) -> Result<(), LayerError> {
    if !target.has_steps {
        return Ok(());
    }
    let workspace = target.open()?;
    let mut flush = Flush::default();
    let now = Time::mark();
    mkdirat(&workspace, target.stage_name(), Mode::RWXU).context("write to the workspace")?;
    let stage = workspace.existing_child(&target.stage_name(), Need::Write)?;
    if options.strategy == Strategy::FailOnConflict {
        check_clock(&stage.meta()?, now)?;
    }

    let mut walk = Walk::new(part.layer, part.context.protected)?.within(selection);
    let mut wanted = std::mem::take(&mut region.files).into_iter().peekable();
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
        let filter = PrivilegeFilter { privileged: options.privileged, path: &path, report };
        let file = copy_with(&leaf, &stage, &slot.name(), |file, attributes| filter.apply(file, attributes))
            .context(format_args!("copy {path:?}"))?;
        file.map_or(Ok(()), |file| flush.add(file))?;
        first_names.extend(leaf.link_key().map(|key| (key, slot.name())));
    }
    for step in &mut region.steps {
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

/// A file server dates changes by its own clock. If that is behind, a change made since the baseline looks
/// older. `made` is of a directory that was made after `now`.
fn check_clock(made: &Meta, now: Time) -> Result<(), LayerError> {
    let stamped = made.latest_ctime();
    if Time(stamped.0.saturating_add(MAX_CLOCK_LAG_SECONDS), stamped.1) >= now {
        return Ok(());
    }
    Err(LayerError::Refused(format!(
        "the clock of the workspace's filesystem is about {} s behind the daemon's, so fail-on-conflict could \
        miss a change; synchronise the two, or commit with another strategy",
        now.0.saturating_sub(stamped.0)
    )))
}
