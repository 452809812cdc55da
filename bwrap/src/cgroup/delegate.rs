//! Enables controllers for the children of a v2 group, and undoes that when the daemon exits.
//!
//! A group that passes controllers on may hold no process. So its processes first move into a child, and
//! nothing can join the group itself until `restore`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use execd_sys::IoContext;
use execd_sys::fs::xattr;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::discover::writable;
use super::{CLEANUP_TIMEOUT, Controller, NAME_PREFIX, remove_abandoned};

/// The child group into which the daemon moves.
pub const OWN_LEAF: &str = "execd-daemon";
/// A process that forks while it is being moved may leave a child behind for the next round.
const MAX_MOVE_ROUNDS: usize = 100;

static IN_USE: Mutex<Option<InUse>> = Mutex::new(None);

/// The group in which this daemon makes those of its sandboxes.
struct InUse {
    path: PathBuf,
    /// Each daemon that uses the group holds a shared lock, so that only the last one restores it.
    directory: File,
    /// The controllers that this daemon enabled.
    enabled: Vec<Controller>,
}

/// Lets the children of the group at `path` use each of `wanted`, or says why they cannot.
/// `is_named` is set if the settings name the group, which makes it the daemon's to manage.
pub fn enable(
    path: &Path,
    wanted: &[Controller],
    is_named: bool,
) -> io::Result<Vec<(Controller, Result<(), String>)>> {
    let directory = File::open(path).context(format_args!("read the cgroup {path:?}"))?;
    // Whoever can read the directory can lock it, so this must not wait.
    let _ = directory.try_lock_shared();
    let offered = words(path, "cgroup.controllers")?;
    let enabled = words(path, "cgroup.subtree_control")?;
    let has = |list: &[String], controller: &Controller| list.iter().any(|name| name == controller.name());
    let usable: Vec<_> = wanted.iter().copied().filter(|controller| has(&offered, controller)).collect();
    if usable.is_empty() {
        return Ok(Vec::new());
    }
    writable(path)?;
    let mut in_use = IN_USE.lock();
    let in_use = in_use.insert(InUse { path: path.into(), directory, enabled: Vec::new() });
    if !is_true_root(path) && !usable.iter().all(|controller| has(&enabled, controller)) {
        vacate(path, is_named)?;
    }
    // One at a time, since the kernel refuses `cpu` while there is a real-time process.
    let enable_one = |controller: Controller| {
        let name = controller.name();
        if has(&enabled, &controller) {
            return (controller, Ok(()));
        }
        let written = fs::write(path.join("cgroup.subtree_control"), format!("+{name}"))
            .context(format_args!("enable the {name} controller in {path:?}"));
        in_use.enabled.extend(written.is_ok().then_some(controller));
        (controller, written.map_err(|error| error.to_string()))
    };
    Ok(usable.into_iter().map(enable_one).collect())
}

fn words(group: &Path, file: &str) -> io::Result<Vec<String>> {
    let text = fs::read_to_string(group.join(file)).context(format_args!("read the cgroup {group:?}"))?;
    Ok(text.split_whitespace().map(Into::into).collect())
}

/// The true root has no type. It alone may have both processes and children with controllers.
fn is_true_root(path: &Path) -> bool {
    !path.join("cgroup.type").exists()
}

/// Moves the group's processes into the leaf, if they are the daemon's to move.
fn vacate(path: &Path, is_named: bool) -> io::Result<()> {
    let pids = words(path, "cgroup.procs")?;
    if pids.is_empty() {
        return Ok(());
    }
    let own = std::process::id().to_string();
    let may_move = pids.contains(&own)
        && (pids.len() == 1 || is_named || is_of_container(path, &pids) || is_delegated(path));
    if !may_move {
        return Err(io::Error::other(format!("other processes share the cgroup {path:?}")));
    }
    let leaf = path.join(OWN_LEAF);
    fs::create_dir_all(&leaf).and_then(|()| move_all(path, &leaf)).context(format_args!("move into {leaf:?}"))
}

/// Whether the group holds a container's first process. systemd keeps its own in `init.scope`.
fn is_of_container(path: &Path, pids: &[String]) -> bool {
    pids.iter().any(|pid| pid == "1") && !path.ends_with("init.scope")
}

/// systemd marks the group of a unit with `Delegate=yes`. It alone may change any other.
fn is_delegated(path: &Path) -> bool {
    let is_marked = |directory: File| {
        let has = |name: &str| xattr::value(&directory, name.as_ref()).is_ok_and(|value| value == b"1");
        has("user.delegate") || has("trusted.delegate")
    };
    File::open(path).is_ok_and(is_marked)
}

fn move_all(from: &Path, to: &Path) -> io::Result<()> {
    for _ in 0..MAX_MOVE_ROUNDS {
        let pids = words(from, "cgroup.procs")?;
        if pids.is_empty() {
            return Ok(());
        }
        for pid in pids {
            match fs::write(to.join("cgroup.procs"), pid) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
                moved => moved?,
            }
        }
    }
    Err(io::Error::other(format!("other processes share the cgroup {from:?}")))
}

/// Leaves the v2 group that the daemon used as it was found, so that processes can join it again. Call it
/// when no sandbox is left.
pub fn restore() {
    let Some(in_use) = IN_USE.lock().take() else { return };
    if let Err(error) = in_use.restore() {
        tracing::warn!(%error, path = ?in_use.path, "the cgroup cannot be restored");
    }
}

impl InUse {
    fn restore(&self) -> io::Result<()> {
        let Self { path, directory, enabled } = self;
        remove_abandoned(path, Instant::now() + CLEANUP_TIMEOUT);
        if is_true_root(path) || directory.try_lock().is_err() || has_foreign_child(path)? {
            return Ok(());
        }
        // The leaf may be an earlier daemon's. It shows that the group once had no controller enabled.
        let leaf = path.join(OWN_LEAF);
        let names = match leaf.exists() {
            true => words(path, "cgroup.subtree_control")?,
            false => enabled.iter().map(|controller| controller.name().into()).collect(),
        };
        for name in names {
            fs::write(path.join("cgroup.subtree_control"), format!("-{name}"))?;
        }
        if leaf.exists() {
            move_all(&leaf, path)?;
            fs::remove_dir(leaf)?;
        }
        Ok(())
    }
}

/// Someone else's group would lose its limits with the controllers.
fn has_foreign_child(path: &Path) -> io::Result<bool> {
    Ok(fs::read_dir(path)?.flatten().any(|entry| {
        let name = entry.file_name();
        entry.path().is_dir() && name != OWN_LEAF && !name.to_string_lossy().starts_with(NAME_PREFIX)
    }))
}
