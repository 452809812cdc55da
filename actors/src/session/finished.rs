//! The finished runs of a session that can still be looked up.

use std::collections::VecDeque;
use std::sync::Arc;

use uuid::Uuid;

use super::Run;

const KEPT_BACKGROUND_RUNS: usize = 256;
const KEPT_FOREGROUND_RUNS: usize = 8;

/// Oldest first.
#[derive(Default)]
pub struct FinishedRuns(VecDeque<Arc<Run>>);

impl FinishedRuns {
    pub fn add(&mut self, run: Arc<Run>) {
        let is_alike = |other: &Arc<Run>| other.is_background() == run.is_background();
        let kept = if run.is_background() { KEPT_BACKGROUND_RUNS } else { KEPT_FOREGROUND_RUNS };
        if self.0.iter().filter(|other| is_alike(other)).count() >= kept {
            let oldest = self.0.iter().position(is_alike);
            oldest.and_then(|index| self.0.remove(index));
        }
        self.0.push_back(run);
    }

    pub fn get(&self, id: Uuid) -> Option<Arc<Run>> {
        self.find(id).cloned()
    }

    pub fn find(&self, id: Uuid) -> Option<&Arc<Run>> {
        self.0.iter().find(|run| run.id == id)
    }
}
