//! Shows a sandbox with a CPU limit only as many processors as it can use.
//!
//! `nproc`, and the thread pools of most languages, count the processors in their affinity mask. With the
//! host's count they would start workers that the limit then throttles. A mask also keeps the kernel from
//! moving a busy process to an idle processor, so a thread here does that for whole sandboxes.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::{Controller, Group};

const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// The pause after each look at the sandboxes is this many times the CPU time of the look.
const PAUSE_FACTOR: u32 = 200;
/// A sandbox that uses less of a processor than this is idle.
const IDLE_SHARE: f64 = 0.02;
/// A sandbox moves only if its present neighbours are busier than its new ones by this factor.
const MIN_GAIN: f64 = 1.5;

static PINNED: Mutex<Pinned> = Mutex::new(Pinned { sandboxes: Vec::new(), is_balancing: false });

struct Pinned {
    sandboxes: Vec<Arc<PinnedSandbox>>,
    is_balancing: bool,
}

struct PinnedSandbox {
    /// Gone once the sandbox has ended. It is never upgraded, since that would delay the group's removal.
    group: Weak<Group>,
    /// The same directories, which this does not hold.
    files: Group,
    init: Pid,
    processors: Mutex<Vec<usize>>,
    /// When its CPU time was last read, and that time in microseconds.
    sample: Mutex<(Instant, u64)>,
}

impl Pinned {
    fn live(&mut self) -> &[Arc<PinnedSandbox>] {
        self.sandboxes.retain(|sandbox| sandbox.group.strong_count() > 0);
        &self.sandboxes
    }
}

/// Gives init, and so all that it starts, the processors that the fewest sandboxes have.
pub fn pin(group: &Arc<Group>, init: u32, millicpus: u32) -> io::Result<()> {
    let init = Pid::from_raw(init.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
    let count = millicpus.div_ceil(1000) as usize;
    let mut processors = available()?;
    if count >= processors.len() {
        return Ok(());
    }
    let mut pinned = PINNED.lock();
    let mut users = vec![0_usize; CpuSet::MAX_CPU];
    for sandbox in pinned.live() {
        sandbox.processors.lock().iter().for_each(|processor| users[*processor] += 1);
    }
    // Ties are broken at random, or all the daemons of a host would begin with the same processor.
    let random = RandomState::new();
    processors.sort_by_key(|processor| (users[*processor], random.hash_one(processor)));
    processors.truncate(count);
    sched_setaffinity(Some(init), &mask(&processors))?;
    pinned.sandboxes.push(Arc::new(PinnedSandbox {
        group: Arc::downgrade(group),
        files: Group { dirs: group.dirs.clone(), held: Vec::new(), locks: Vec::new(), ids: Arc::default() },
        init,
        processors: Mutex::new(processors),
        sample: Mutex::new((Instant::now(), 0)),
    }));
    if pinned.sandboxes.len() > 1 && !pinned.is_balancing {
        // If this fails, the next sandbox tries again.
        pinned.is_balancing =
            std::thread::Builder::new().name("execd-affinity".into()).spawn(balance).is_ok();
    }
    Ok(())
}

fn available() -> rustix::io::Result<Vec<usize>> {
    let own = sched_getaffinity(Some(getpid()))?;
    Ok((0..CpuSet::MAX_CPU).filter(|processor| own.is_set(*processor)).collect())
}

fn mask(processors: &[usize]) -> CpuSet {
    let mut mask = CpuSet::new();
    processors.iter().for_each(|processor| mask.set(*processor));
    mask
}

/// Runs for as long as two sandboxes could be in each other's way.
fn balance() {
    let mut pause = MIN_INTERVAL;
    loop {
        // The kernel gives no event when a processor becomes crowded.
        std::thread::sleep(pause);
        let began = own_cpu_time();
        let is_crowded = may_be_crowded();
        let sandboxes = {
            let mut pinned = PINNED.lock();
            pinned.is_balancing = pinned.live().len() > 1;
            if !pinned.is_balancing {
                return;
            }
            is_crowded.then(|| pinned.sandboxes.clone())
        };
        if let Some(sandboxes) = sandboxes {
            let uses =
                sandboxes.iter().map(|sandbox| (sandbox.processors.lock().clone(), sandbox.cpus_used()));
            for (index, processors) in spread(uses.collect(), &available().unwrap_or_default()) {
                sandboxes[index].move_to(processors);
            }
        }
        pause = MIN_INTERVAL.max(own_cpu_time().saturating_sub(began) * PAUSE_FACTOR);
    }
}

fn own_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Whether at least two threads besides this one want to run. See proc_loadavg(5).
fn may_be_crowded() -> bool {
    let text = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let runnable = text.split([' ', '/']).nth(3).and_then(|count| count.parse::<u32>().ok());
    runnable.is_none_or(|count| count > 2)
}

/// Takes each sandbox's processors and how many CPUs it uses. Returns the new processors of those that
/// should move, by their index.
fn spread(uses: Vec<(Vec<usize>, f64)>, available: &[usize]) -> Vec<(usize, Vec<usize>)> {
    let share = |(processors, cpus): &(Vec<usize>, f64)| cpus / processors.len() as f64;
    let mut load = vec![0.0; CpuSet::MAX_CPU];
    for used in &uses {
        used.0.iter().for_each(|processor| load[*processor] += share(used));
    }
    let mut moves = Vec::new();
    for (index, used) in uses.iter().enumerate().filter(|(_, used)| share(used) >= IDLE_SHARE) {
        let mut processors = used.0.clone();
        for slot in 0..processors.len() {
            let from = processors[slot];
            let others = available.iter().copied().filter(|other| !processors.contains(other));
            if let Some(to) = others.min_by(|a, b| load[*a].total_cmp(&load[*b]))
                && load[from] - share(used) > load[to] * MIN_GAIN + IDLE_SHARE
            {
                load[from] -= share(used);
                load[to] += share(used);
                processors[slot] = to;
            }
        }
        if processors != used.0 {
            moves.push((index, processors));
        }
    }
    moves
}

impl PinnedSandbox {
    /// The average since the last call.
    fn cpus_used(&self) -> f64 {
        let Some(total) = self.files.cpu_microseconds() else { return 0.0 };
        let (then, before) = std::mem::replace(&mut *self.sample.lock(), (Instant::now(), total));
        Duration::from_micros(total.saturating_sub(before)).div_duration_f64(then.elapsed())
    }

    /// A thread that has chosen its own processors keeps them.
    fn move_to(&self, processors: Vec<usize>) {
        let new = mask(&processors);
        let old = mask(&std::mem::replace(&mut *self.processors.lock(), processors));
        let list = self.files.file(Controller::Cpu, "tasks", "cgroup.threads");
        // Init's pid is its own for as long as the group exists, but for the moment of its removal.
        let Some(Ok(threads)) = list.map(fs::read_to_string) else { return };
        let threads = threads.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?));
        for thread in std::iter::once(self.init).chain(threads) {
            if sched_getaffinity(Some(thread)).is_ok_and(|own| own == old) {
                // It may have ended, or have another uid where the daemon lacks CAP_SYS_NICE.
                let _ = sched_setaffinity(Some(thread), &new);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_of_two_busy_neighbours_moves_to_the_quietest_processor() {
        let uses = vec![(vec![0], 0.0), (vec![0], 0.5), (vec![0], 0.5), (vec![1], 0.9), (vec![2], 0.1)];
        assert_eq!(spread(uses, &[0, 1, 2])[0], (1, vec![2]));
    }

    #[test]
    fn nothing_moves_for_a_small_gain() {
        let even = vec![(vec![0], 0.5), (vec![0], 0.5), (vec![1], 1.0)];
        assert_eq!(spread(even, &[0, 1]), []);
        assert_eq!(spread(vec![(vec![0, 1], 2.0), (vec![0], 0.0)], &[0, 1, 2]), []);
    }
}
