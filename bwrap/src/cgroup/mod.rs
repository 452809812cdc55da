//! Limits on a sandbox's memory, processors and processes, with cgroup v1 or v2.
//!
//! A sandbox with limits gets a group of its own in each hierarchy. Init stays outside, so it is
//! never killed for memory and can always start a shell. Everything here but `Group::usage` and
//! `Group::memory_kills`, which read the kernel's counters, may block.

pub mod affinity;
pub mod container;
mod delegate;
mod discover;

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use execd_sys::IoContext;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::delegate::restore as restore_cgroup;

const NAME_PREFIX: &str = "execd-session-";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
/// How long a start waits for the processes of a dead daemon to finish dying.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// In thousandths of a processor.
    pub millicpus: Option<u32>,
    pub pids: Option<u32>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_microseconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
    /// Only v1 has it apart from `Cpu`.
    CpuAccounting,
}

impl Controller {
    const ALL: [Self; 4] = [Self::Memory, Self::Cpu, Self::Pids, Self::CpuAccounting];

    fn name(self) -> &'static str {
        ["memory", "cpu", "pids", "cpuacct"][self as usize]
    }
}

/// A directory in one hierarchy.
#[derive(Clone, Debug)]
struct CgroupDir {
    path: PathBuf,
    unified: bool,
}

/// Makes the cgroups of sandboxes.
pub struct Cgroups {
    /// For each controller, where groups are made, or why they cannot be.
    parents: [Result<CgroupDir, String>; 4],
    freezer_parent: Option<CgroupDir>,
    /// Starts each group's name. A daemon in another pid namespace can have the same pid.
    prefix: String,
    serials: AtomicU64,
    /// The ids of the groups in the unified hierarchy that exist now.
    ids: Arc<Mutex<HashSet<u64>>>,
}

impl Cgroups {
    /// Uses `root`, a delegated v2 directory, or else the daemon's own cgroups. Call it before the
    /// daemon has children. It also removes the groups that a dead daemon left there.
    pub fn find(root: Option<&Path>) -> Self {
        let parents = discover::parents(root);
        let deadline = Instant::now() + CLEANUP_TIMEOUT;
        let freezer_parent = discover::freezer_parent(&parents);
        for parent in parents.iter().flatten().chain(&freezer_parent) {
            remove_abandoned(&parent.path, deadline);
        }
        let random = RandomState::new().hash_one(());
        let prefix = format!("{NAME_PREFIX}{}-{random:016x}", std::process::id());
        Self { parents, freezer_parent, prefix, serials: AtomicU64::new(0), ids: Arc::default() }
    }

    pub fn support(&self, controller: Controller) -> Result<(), String> {
        self.parents[controller as usize].as_ref().map(drop).map_err(Clone::clone)
    }

    /// Whether this is the v2 id of a sandbox's group.
    pub fn has_id(&self, id: u64) -> bool {
        self.ids.lock().contains(&id)
    }

    pub fn create(&self, limits: Limits) -> io::Result<Group> {
        let name = format!("{}-{}", self.prefix, self.serials.fetch_add(1, Ordering::Relaxed));
        let dir = |parent: &CgroupDir| CgroupDir { path: parent.path.join(&name), unified: parent.unified };
        let dirs = self.parents.each_ref().map(|parent| parent.as_ref().ok().map(dir));
        let mut group =
            Group { dirs: dirs.clone(), held: Vec::new(), locks: Vec::new(), ids: self.ids.clone() };
        for dir in dirs.into_iter().flatten().chain(self.freezer_parent.as_ref().map(dir)) {
            if !group.held.iter().any(|(held, ..)| held.path == dir.path) {
                let directory =
                    make_locked(&dir.path).context(format_args!("create the cgroup {:?}", dir.path))?;
                let id = directory.metadata()?.ino();
                self.ids.lock().extend(dir.unified.then_some(id));
                group.held.push((dir, id));
                group.locks.push(directory.into());
            }
        }
        group.limit(limits)?;
        Ok(group)
    }
}

/// The lock tells other daemons that the group's owner lives.
fn make_locked(path: &Path) -> io::Result<File> {
    for _ in 0..3 {
        fs::create_dir_all(path)?;
        // Another daemon that is just starting may take it for abandoned.
        match File::open(path) {
            Ok(directory) if directory.lock().is_ok() && path.exists() => return Ok(directory),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                let _ = fs::remove_dir(path);
                return Err(error);
            }
            _ => {}
        }
    }
    Err(io::Error::other("it keeps being removed"))
}

fn remove_abandoned(parent: &Path, deadline: Instant) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(NAME_PREFIX)
            && let Ok(directory) = File::open(entry.path())
            && directory.try_lock().is_ok()
        {
            // The kernel refuses while a process is in it, and v1 gives no event for the last one's end.
            while fs::remove_dir(entry.path()).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
                && Instant::now() < deadline
            {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

fn is_swap_on() -> bool {
    // The first line is a heading.
    fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1)
}

/// One sandbox's groups. Dropping it removes them, so its processes must be gone by then.
pub struct Group {
    dirs: [Option<CgroupDir>; 4],
    /// Each distinct directory, and its inode.
    held: Vec<(CgroupDir, u64)>,
    locks: Vec<OwnedFd>,
    ids: Arc<Mutex<HashSet<u64>>>,
}

impl Group {
    /// The path of a controller's file, given its v1 and its v2 name.
    fn file(&self, controller: Controller, v1: &str, v2: &str) -> Option<PathBuf> {
        self.dirs[controller as usize].as_ref().map(|dir| dir.path.join(if dir.unified { v2 } else { v1 }))
    }

    fn set(&self, controller: Controller, (v1, v2): (&str, &str), value: impl ToString) -> io::Result<()> {
        let path = self.file(controller, v1, v2).ok_or(io::ErrorKind::Unsupported);
        let value = value.to_string();
        path.map_err(Into::into)
            .and_then(|path| fs::write(path, &value))
            .context(format_args!("set the {} limit to {value}", controller.name()))
    }

    fn is_unified(&self, controller: Controller) -> bool {
        self.dirs[controller as usize].as_ref().is_some_and(|dir| dir.unified)
    }

    fn limit(&self, limits: Limits) -> io::Result<()> {
        if let Some(bytes) = limits.memory_bytes {
            self.set(Controller::Memory, ("memory.limit_in_bytes", "memory.max"), bytes)?;
            self.limit_swap(bytes, is_swap_on)?;
        }
        if let Some(millicpus) = limits.millicpus {
            // The period is the default one in both versions.
            let quota = u64::from(millicpus) * CPU_PERIOD_MICROSECONDS / 1000;
            match self.set(Controller::Cpu, ("cpu.cfs_quota_us", "cpu.max"), quota) {
                // v1 refuses a quota above that of a group further up. That lower one binds, as in v2.
                Err(error)
                    if error.kind() == io::ErrorKind::InvalidInput && !self.is_unified(Controller::Cpu) => {}
                set => set?,
            }
        }
        limits.pids.map_or(Ok(()), |pids| self.set(Controller::Pids, ("pids.max", "pids.max"), pids))
    }

    /// Keeps the group from passing its memory limit of `bytes` by swapping.
    fn limit_swap(&self, bytes: u64, is_swap_on: impl FnOnce() -> bool) -> io::Result<()> {
        let names = ("memory.memsw.limit_in_bytes", "memory.swap.max");
        // The file is missing where the kernel does not count swap.
        let is_counted = self.file(Controller::Memory, names.0, names.1).is_some_and(|file| file.exists());
        match (is_counted, self.is_unified(Controller::Memory)) {
            (true, true) => self.set(Controller::Memory, names, 0),
            // v1 counts memory and swap together.
            (true, false) => self.set(Controller::Memory, names, bytes),
            // At its limit, such a group then gives up only file pages.
            (false, false) => self.set(Controller::Memory, ("memory.swappiness", ""), 0),
            (false, true) if is_swap_on() => {
                Err(io::Error::other("swap is on, and the kernel does not count it"))
            }
            (false, true) => Ok(()),
        }
    }

    pub(crate) fn directories(&self) -> Vec<PathBuf> {
        self.held.iter().map(|(dir, ..)| dir.path.clone()).collect()
    }

    /// The directories, open and locked. Whoever takes them must keep them while the groups are in use.
    pub(crate) fn take_locks(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.locks)
    }

    /// A process with one thread joins by writing "0" to each of these.
    pub(crate) fn procs_files(&self) -> io::Result<Vec<OwnedFd>> {
        // Moving only the calling thread spares v1 a lock that takes milliseconds.
        let procs_file = |dir: &CgroupDir| dir.path.join(if dir.unified { "cgroup.procs" } else { "tasks" });
        self.held
            .iter()
            .map(|(dir, ..)| Ok(File::options().write(true).open(procs_file(dir))?.into()))
            .collect()
    }

    /// `cgroup.freeze` and `cgroup.events`, through which init pauses the sandbox, if there is a v2 group.
    pub(crate) fn open_freezer(&self) -> Option<io::Result<[OwnedFd; 2]>> {
        let (dir, ..) = self.held.iter().find(|(dir, ..)| dir.unified)?;
        let open = || {
            let freeze = File::options().write(true).open(dir.path.join("cgroup.freeze"))?;
            io::Result::Ok([freeze.into(), File::open(dir.path.join("cgroup.events"))?.into()])
        };
        Some(open().context("open the cgroup's freezer"))
    }

    /// The number after `key` in a controller's file, or the file's one number if `key` is empty.
    fn counter(&self, controller: Controller, (v1, v2): (&str, &str), key: &str) -> Option<u64> {
        let text = fs::read_to_string(self.file(controller, v1, v2)?).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
    }

    fn cpu_microseconds(&self) -> Option<u64> {
        let cpu_v1 = || {
            self.counter(Controller::CpuAccounting, ("cpuacct.usage", ""), "")
                .map(|nanoseconds| nanoseconds / 1000)
        };
        if self.is_unified(Controller::Cpu) {
            self.counter(Controller::Cpu, ("cpu.stat", "cpu.stat"), "usage_usec ")
        } else {
            cpu_v1()
        }
    }

    pub fn usage(&self) -> Usage {
        Usage {
            memory_bytes: self.counter(Controller::Memory, ("memory.usage_in_bytes", "memory.current"), ""),
            cpu_microseconds: self.cpu_microseconds(),
            pids: self.counter(Controller::Pids, ("pids.current", "pids.current"), ""),
        }
    }

    /// How many processes the kernel has killed for passing the memory limit.
    pub fn memory_kills(&self) -> u64 {
        self.counter(Controller::Memory, ("memory.oom_control", "memory.events"), "oom_kill ").unwrap_or(0)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for (dir, id) in &self.held {
            if dir.unified {
                self.ids.lock().remove(id);
            }
            // Once it is unlocked, a daemon that is just starting may remove it first.
            if let Err(error) = fs::remove_dir(&dir.path)
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!(%error, path = ?dir.path, "a cgroup stays until the next start");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No kernel that the tests boot can be told not to count swap, so this group is an empty directory.
    #[test]
    fn where_swap_is_not_counted_it_is_shut_off_or_the_limit_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let group = |unified| Group {
            dirs: [Some(CgroupDir { path: directory.path().into(), unified }), None, None, None],
            held: Vec::new(),
            locks: Vec::new(),
            ids: Arc::default(),
        };
        group(true).limit_swap(1 << 26, || false).unwrap();
        assert!(group(true).limit_swap(1 << 26, || true).unwrap_err().to_string().contains("swap is on"));
        group(false).limit_swap(1 << 26, || true).unwrap();
        assert_eq!(fs::read_to_string(directory.path().join("memory.swappiness")).unwrap(), "0");
    }
}
