//! Applies layers to their workspaces, all or nothing, at a cost that follows the layers' size.
//!
//! 1. With filters, `compare` gives the paths to commit, as it does for the list of changes.
//! 2. `materialize_renames` makes each layer independent of the workspace's directories that are about
//!    to move.
//! 3. `plan` compares the layer with the ledger and the workspace. It asks `conflict` about each path, and
//!    if there is any conflict, [`commit`] refuses before it writes to a workspace.
//! 4. `stage` copies the new files into a hidden staging directory in the workspace, or in each of its `regions`.
//! 5. `apply` exchanges them with the old ones. Only this changes what the workspace shows.
//!
//! The `journal` records all of it ahead of time. Until it says that the commit is done, a failure
//! or a crash leads to `undo`. Nothing may write to the layers meanwhile.

mod apply;
mod conflict;
mod directories;
mod effects;
mod foreign;
mod git;
mod history;
mod journal;
mod plan;
mod privilege;
mod recent;
mod regions;
mod removal;
mod stage;
mod step;
mod undo;
mod visibility;

use std::mem::take;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_sys::IoContext;
use execd_sys::fs::Time;

pub use self::journal::Journals;
use self::journal::{CommitTarget, Journal};
use self::plan::Plan;
use self::regions::Region;
use crate::compare::{Comparison, relative_name};
use crate::error::LayerError;
use crate::filter::Filters;
use crate::layer::Layer;
use crate::ledger::Ledger;
use crate::rename::{MountContext, Renames, mark_new_directories, materialize_renames};
use crate::selection::Selection;

/// The most dropped things, and the most conflicts, that a commit lists.
const MAX_LISTED: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    #[default]
    Overwrite,
    /// Only adds paths that the workspace lacks.
    SkipExisting,
    /// Refuses if the workspace has changed at a path that the commit would change.
    FailOnConflict,
}

/// One layer's share of a commit.
pub struct CommitPart<'a> {
    pub layer: &'a Layer,
    pub context: MountContext<'a>,
    /// Commits only these paths from the workspace, and what lies below them.
    pub paths: Option<Vec<PathBuf>>,
    /// `since` must be absent.
    pub filters: Filters,
}

impl CommitPart<'_> {
    fn select(&self) -> Result<Selection, LayerError> {
        if self.layer.is_stored() {
            return Err(LayerError::Refused("commit applies only to host workspaces".into()));
        }
        if self.filters.is_empty() {
            return Ok(Selection::new(self.paths.as_deref()));
        }
        let comparison = self.layer.comparison(self.context.protected.into(), self.filters.clone())?;
        Selection::of_differences(&Comparison { is_for_commit: true, ..comparison }, self.paths.as_deref())
    }

    /// Makes the layer independent of the workspace's directories that the commit may change.
    fn detach(&self, selection: &Rc<Selection>) -> Result<Renames, LayerError> {
        // A rename leaves its old name displaced. Only a walk of the whole layer finds the new one.
        if selection.filtered().is_some_and(|differences| !differences.has_displaced_directory) {
            return mark_new_directories(self.layer, self.context.protected, selection)
                .map(|()| Renames::new());
        }
        materialize_renames(self.layer, self.context, None)
    }
}

pub struct CommitOptions {
    pub strategy: Strategy,
    /// Whether to keep setuid bits, security attributes and device nodes.
    pub privileged: bool,
    /// When the session began, or the one that it was forked from.
    pub began: Time,
    /// Whether it has processes, paused now, that may go on writing.
    pub has_writers: bool,
}

#[derive(Debug, Default)]
pub struct CommitReport {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    /// Sockets, device nodes, deletions that would have hit a file the session never saw, and what
    /// `SkipExisting` left out.
    pub skipped: u64,
    /// The first thousand.
    pub dropped: Vec<Dropped>,
}

/// Something in the layer that the workspace did not get.
#[derive(Debug)]
pub struct Dropped {
    pub path: PathBuf,
    pub what: String,
}

impl CommitReport {
    pub(super) fn note_drop(&mut self, path: &Path, what: impl Into<String>) {
        if self.dropped.len() < MAX_LISTED {
            self.dropped.push(Dropped { path: path.into(), what: what.into() });
        }
    }
}

/// No other commit may be in progress on these workspaces, or on any inside or around them.
pub fn commit(
    parts: &[CommitPart],
    options: &CommitOptions,
    journals: &Journals,
) -> Result<CommitReport, LayerError> {
    let mut outcome = commit_parts(parts, options, journals);
    if let [CommitPart { filters: Filters { directory, .. }, .. }] = parts
        && !directory.as_os_str().is_empty()
    {
        let shorten = |path: &mut PathBuf| *path = relative_name(path, directory).to_owned();
        match &mut outcome {
            Ok(report) => report.dropped.iter_mut().map(|dropped| &mut dropped.path).for_each(shorten),
            Err(LayerError::Conflict { paths, .. }) => paths.iter_mut().for_each(shorten),
            Err(_) => {}
        }
    }
    outcome
}

fn commit_parts(
    parts: &[CommitPart],
    options: &CommitOptions,
    journals: &Journals,
) -> Result<CommitReport, LayerError> {
    let overlaps = |other: &Path| {
        let mut workspaces = parts.iter().map(|part| &part.layer.origin.workspace);
        workspaces.any(|workspace| workspace.starts_with(other) || other.starts_with(workspace))
    };
    journals.recover(overlaps).context("clear up after an earlier commit")?;

    let mut report = CommitReport::default();
    let mut plans = Vec::new();
    let mut targets = Vec::new();
    let selections = parts.iter().map(|part| part.select().map(Rc::new)).collect::<Result<Vec<_>, _>>()?;
    for (part, selection) in parts.iter().zip(selections) {
        let directory =
            part.layer.directory().ok_or_else(|| LayerError::Refused("it is not stored".into()))?;
        let renames = part.detach(&selection)?;
        let plan = plan::plan(part, selection, options, &Ledger::load(directory)?, &renames, &mut report)?;
        targets.push(CommitTarget::new(part.layer, directory, !plan.steps.is_empty())?);
        plans.push(plan);
    }
    let count = plans.iter().map(|plan| plan.conflicts.len()).sum();
    if count > 0 {
        let paths = plans.into_iter().flat_map(|plan| plan.conflicts).take(MAX_LISTED).collect();
        return Err(LayerError::Conflict { count, paths });
    }

    let drafts: Vec<_> = targets.iter().map(CommitTarget::ledger_draft).collect();
    let regions = divide(&mut plans, &mut targets, &mut report)?;
    let mut journal = journals.begin(targets)?;
    let outcome = stage_and_apply(&mut journal, parts, &mut plans, regions, options, &mut report);
    let concluded = journal.conclude();
    let committed_at = outcome.as_ref().ok().copied();
    let until = Time::strict_mark();
    for ((CommitPart { layer, .. }, plan), draft) in parts.iter().zip(&plans).zip(drafts) {
        plan.effects.record(&layer.origin.workspace, committed_at, until);
        if let (Some(directory), Ok(_), Ok(())) = (layer.directory(), &outcome, &concluded) {
            // If this fails, a later commit may report a false conflict, but loses nothing.
            let _ = plan.effects.record_unlinks(directory, &draft, until);
        }
    }
    match (outcome.map(drop), concluded) {
        (Ok(()), Ok(())) => Ok(report),
        (Ok(()), Err(error)) => {
            tracing::warn!(%error, "a commit's staging directory stays until the next commit or start");
            Ok(report)
        }
        (Err(error), Ok(())) => Err(error),
        (Err(error), Err(second)) => Err(std::io::Error::other(format!(
            "{error}; then {second}; the next commit or start will undo the rest"
        ))
        .into()),
    }
}

/// Moves the plans' steps into regions, and adds a target for each region below a workspace's root.
/// Returns each target's region, with the index of its plan.
fn divide(
    plans: &mut [Plan],
    targets: &mut Vec<CommitTarget>,
    report: &mut CommitReport,
) -> Result<Vec<(usize, Region)>, LayerError> {
    let mut roots = Vec::new();
    let mut nested = Vec::new();
    for (index, plan) in plans.iter_mut().enumerate() {
        if plan.steps.is_empty() {
            roots.push((index, Region::default()));
            continue;
        }
        let regions =
            regions::divide(targets[index].open()?, take(&mut plan.steps), take(&mut plan.files), report);
        let mut regions = regions.context("read the workspace")?.into_iter().map(|region| (index, region));
        roots.extend(regions.next());
        nested.extend(regions);
    }
    for (index, region) in &nested {
        targets.push(targets[*index].for_region(&region.path)?);
    }
    roots.append(&mut nested);
    Ok(roots)
}

/// Returns the time of the commit.
fn stage_and_apply(
    journal: &mut Journal,
    parts: &[CommitPart],
    plans: &mut [Plan],
    mut regions: Vec<(usize, Region)>,
    options: &CommitOptions,
    report: &mut CommitReport,
) -> Result<Time, LayerError> {
    for ((index, region), target) in regions.iter_mut().zip(journal.targets()) {
        stage::fill(target, &parts[*index], &plans[*index].selection, region, options, report)?;
    }
    journal.record_steps(regions.iter_mut().map(|(_, region)| take(&mut region.steps)).collect())?;
    for ((target, steps), (_, region)) in journal.targets().iter().zip(journal.steps()).zip(&regions) {
        apply::apply(target, &region.path, steps, options.strategy != Strategy::Overwrite, report)?;
    }
    // A write that shared its time with this commit's would look like no change to the next.
    let now = Time::strict_mark();
    for (index, (plan, target)) in plans.iter_mut().zip(journal.targets()).enumerate() {
        let Plan { ledger, effects, is_whole, .. } = plan;
        let own = regions.iter().zip(journal.steps()).filter(|((of_plan, _), _)| *of_plan == index);
        effects.note_in(&mut ledger.baselines, own.flat_map(|(_, steps)| steps), now);
        if *is_whole {
            effects.repositories.note_whole_commit(&mut ledger.baselines, now);
        }
        ledger.date(now);
        ledger.had_writers |= options.has_writers;
        ledger.settled_at = if *is_whole { Some(now) } else { ledger.settled_at };
        ledger.write(&target.ledger_draft())?.sync_data().context("write the ledger")?;
    }
    journal.record_done()?;
    Ok(now)
}
