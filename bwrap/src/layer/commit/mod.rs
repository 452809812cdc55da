//! Applies a layer to its workspace, at a cost that follows the layer's size.
//!
//! 1. `detach` makes the layer independent of the workspace's directories that are about to move.
//! 2. `plan` compares it with the ledger and the workspace, and may refuse.
//! 3. `stage` copies the new files into a hidden directory in the workspace.
//! 4. `apply` renames them into place. Only this step changes what the workspace shows.
//!
//! Nothing may write to the layer meanwhile.

mod apply;
mod copy;
mod detach;
mod plan;
mod sight;
mod stage;

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use self::stage::Stage;
use super::directory::Need;
use super::ledger::Ledger;
use super::meta::Time;
use super::{Layer, LayerError};

const MAX_LISTED_DROPS: usize = 1000;

pub struct CommitOptions<'a> {
    /// The overlay that uses this layer, if one is mounted.
    pub merged: Option<BorrowedFd<'a>>,
    /// Paths in the workspace that must stay as they are.
    pub protected: &'a [PathBuf],
    /// Whether to keep setuid bits, security attributes and device nodes.
    pub privileged: bool,
    /// When the session was created.
    pub began: SystemTime,
    /// Whether it has processes, paused now, that may go on writing.
    pub has_writers: bool,
}

#[derive(Debug, Default)]
pub struct CommitReport {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    /// Sockets, device nodes, and deletions that would have hit a file the session never saw.
    pub skipped: u64,
    /// The first thousand.
    pub dropped: Vec<Dropped>,
    /// The bytes that were copied into the layer for renamed directories.
    pub layer_growth: u64,
}

/// Something in the layer that the workspace did not get.
#[derive(Debug)]
pub struct Dropped {
    pub path: PathBuf,
    pub what: String,
}

impl CommitReport {
    fn note_drop(&mut self, path: &Path, what: impl Into<String>) {
        if self.dropped.len() < MAX_LISTED_DROPS {
            self.dropped.push(Dropped { path: path.into(), what: what.into() });
        }
    }
}

impl Layer {
    /// Adds what it does to `report`.
    pub fn commit(&self, options: &CommitOptions, report: &mut CommitReport) -> Result<(), LayerError> {
        let renames = detach::detach(self, options, report)?;
        let previous = Ledger::load(&self.directory)?;
        let mut plan = plan::plan(self, options, &previous, report)?;
        if !plan.steps.is_empty() {
            let workspace = self.open_workspace(Need::Write)?;

            let stage = Stage::fill(
                self.open_workspace(Need::Write)?,
                self.open_upper()?,
                &plan.steps,
                options.privileged,
                report,
            )?;
            apply::apply(workspace, stage, &plan.steps, renames, &previous, report)?;
        }
        let now = Time::from(SystemTime::now());
        (plan.ledger.committed_at, plan.ledger.had_writers) = (Some(now), options.has_writers);
        plan.ledger.save(&self.directory)?;
        // Before Linux 6.13 file times advance in ticks of some milliseconds. A write in the same
        // tick as the last one would look like no change to the next commit.
        while Time::last_tick() <= now && now <= SystemTime::now().into() {
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(())
    }
}
