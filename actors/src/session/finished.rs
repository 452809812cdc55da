//! The finished runs of a session that can still be looked up.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;

use super::run::Run;

const KEPT_BACKGROUND_RUNS: usize = 256;
/// For all sessions together, retained ones included. A record takes about 1 KiB without its output.
const TOTAL_BACKGROUND_RUNS: usize = 65_536;
const KEPT_FOREGROUND_RUNS: usize = 8;

static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
static BACKGROUND: Mutex<Records<Arc<Run>>> =
    Mutex::new(Records::new(KEPT_BACKGROUND_RUNS, TOTAL_BACKGROUND_RUNS));

fn background() -> MutexGuard<'static, Records<Arc<Run>>> {
    BACKGROUND.lock()
}

#[derive(Default)]
pub struct FinishedRuns {
    /// Oldest first.
    foreground: VecDeque<Arc<Run>>,
    /// The key of its runs in `BACKGROUND`, once it has had one.
    owner: Option<u64>,
}

impl FinishedRuns {
    pub fn add(&mut self, run: Arc<Run>) {
        if run.is_background() {
            let owner = *self.owner.get_or_insert_with(|| NEXT_OWNER.fetch_add(1, Relaxed));
            return background().add(owner, run);
        }
        if self.foreground.len() == KEPT_FOREGROUND_RUNS {
            self.foreground.pop_front();
        }
        self.foreground.push_back(run);
    }

    pub fn get(&self, id: Uuid) -> Option<Arc<Run>> {
        let foreground = self.foreground.iter().find(|run| run.id == id).cloned();
        foreground.or_else(|| background().of(self.owner?).find(|run| run.id == id).cloned())
    }
}

impl Drop for FinishedRuns {
    fn drop(&mut self) {
        if let Some(owner) = self.owner {
            while background().remove_oldest_of(owner) {}
        }
    }
}

/// Keeps the newest records, up to a count for each owner and a total.
struct Records<T> {
    /// By owner and sequence number.
    records: BTreeMap<(u64, u64), T>,
    /// By sequence number.
    owners: BTreeMap<u64, u64>,
    sequence: u64,
    max_per_owner: usize,
    max_total: usize,
}

fn keys_of(owner: u64) -> RangeInclusive<(u64, u64)> {
    (owner, 0)..=(owner, u64::MAX)
}

impl<T> Records<T> {
    const fn new(max_per_owner: usize, max_total: usize) -> Self {
        Self { records: BTreeMap::new(), owners: BTreeMap::new(), sequence: 0, max_per_owner, max_total }
    }

    fn add(&mut self, owner: u64, record: T) {
        self.sequence += 1;
        self.records.insert((owner, self.sequence), record);
        self.owners.insert(self.sequence, owner);
        if self.of(owner).count() > self.max_per_owner {
            self.remove_oldest_of(owner);
        }
        if self.records.len() > self.max_total
            && let Some((_, &oldest)) = self.owners.first_key_value()
        {
            self.remove_oldest_of(oldest);
        }
    }

    fn of(&self, owner: u64) -> impl Iterator<Item = &T> {
        self.records.range(keys_of(owner)).map(|(_, record)| record)
    }

    /// Returns false if the owner has none.
    fn remove_oldest_of(&mut self, owner: u64) -> bool {
        let Some((&(_, sequence), _)) = self.records.range(keys_of(owner)).next() else { return false };
        self.records.remove(&(owner, sequence));
        self.owners.remove(&sequence);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_at_its_limit_loses_its_own_oldest_and_past_the_total_the_oldest_of_all_goes() {
        let mut records = Records::new(2, 3);
        let kept = |records: &Records<char>| [0, 1, 2].map(|owner| records.of(owner).collect::<String>());
        for (owner, record) in [(1, 'a'), (0, 'b'), (0, 'c'), (0, 'd')] {
            records.add(owner, record);
        }
        assert_eq!(kept(&records), ["cd", "a", ""]);
        records.add(2, 'e');
        assert_eq!(kept(&records), ["cd", "", "e"]);
        records.add(2, 'f');
        assert_eq!(kept(&records), ["d", "", "ef"]);
    }
}
