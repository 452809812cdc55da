//! Keeps a session's overlays up to date with what the daemon writes to their workspaces.
//!
//! An overlay caches the names that it has looked up. A refresh drops them, except for those in use. So
//! a session stays stale, and refreshes before all its work, until one refresh finds nothing in use.
//!
//! The actor decides when: `admit_waiters` starts `before_work`, and `follow_host_writes` serves the
//! processes that run between admissions.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd_bwrap::{Access, Sandbox};
use execd_shell::ShellLease;
use execd_sys::fs::View;
use ractor::ActorRef;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Session;
use super::message::Message;
use super::mounts::SessionMounts;
use crate::error::Error;
use crate::host_writes;

/// A stream of host writes refreshes running processes at most this often, since each refresh costs them their cache.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// Typed input waits no longer than this for admission, since the work ahead of it may be waiting for that input.
const TERMINAL_TIMEOUT: Duration = Duration::from_secs(1);

/// The outcome of a refresh that work was waiting for.
pub struct Refreshed {
    /// The generation of `host_writes` when it began.
    pub generation: u64,
    /// Whether nothing was in use, so that no stale name is left.
    pub is_complete: io::Result<bool>,
}

impl SessionMounts {
    /// Whether the daemon may have written to a workspace of its overlays since `generation`.
    pub(super) fn is_stale(&self, generation: u64) -> bool {
        self.host_overlays().any(|(_, layer)| host_writes::has_changed(&layer.origin.workspace, generation))
    }
}

/// Refreshes the overlays and tells the actor, which admits nothing meanwhile. `is_alone` says that
/// no work is admitted already, since a file request holds names that init cannot see.
/// If this panics, the lease ends the session.
pub(super) async fn before_work(
    actor: ActorRef<Message>,
    mounts: Arc<SessionMounts>,
    mut lease: ShellLease,
    is_alone: bool,
) {
    execd_sys::failpoint::hit("refresh");
    let generation = host_writes::generation();
    let is_complete = match refresh_around_shell(&mounts, &mut lease).await {
        Ok(is_unused) => Ok(is_unused && is_alone),
        // Work that needs the sandbox will find that it has ended, and a diff does not need it.
        Err(_) if !lease.executor().is_alive() => Ok(false),
        Err(error) => Err(error),
    };
    check_git_indexes(mounts).await;
    // First, so that the work that was waiting gets the main shell.
    lease.give_back();
    let _ = actor.cast(Message::Refreshed(Refreshed { generation, is_complete }));
}

/// The work that follows sees each workspace's git index as it is now, and a commit must know that.
async fn check_git_indexes(mounts: Arc<SessionMounts>) {
    if mounts.overlays().any(|(_, layer)| layer.has_git_index()) {
        let _ =
            spawn_blocking(move || mounts.overlays().for_each(|(_, layer)| layer.check_git_index())).await;
    }
}

/// Returns whether no process had anything of the overlays in use.
async fn refresh_around_shell(mounts: &SessionMounts, lease: &mut ShellLease) -> io::Result<bool> {
    let sandbox = lease.executor().clone();
    let pid = lease.shell().map(|shell| shell.pid());
    let cwd = pid.map_or(Cwd::Uncached, |pid| locate_cwd(&sandbox, mounts, pid));
    let mut inside = lease.shell().filter(|_| cwd == Cwd::Cached);
    if let Some(shell) = &mut inside {
        shell.step_out().await;
        shell.settle().await;
    }
    let refreshed = async {
        // Any other process could open a stale name just before the refresh, and close it just after.
        let is_unused = cwd != Cwd::Deleted
            && sandbox.process_count(pid).await? == 0
            && sandbox
                .mount_users(mounts.host_overlays().map(|(index, _)| index).collect(), pid)
                .await?
                .is_empty();
        sandbox.refresh().await.map(|()| is_unused)
    };
    let refreshed = refreshed.await;
    if let Some(shell) = inside {
        shell.step_in().await;
    }
    refreshed
}

/// What the shell's current directory means for a refresh.
#[derive(Clone, Copy, PartialEq)]
enum Cwd {
    /// It is an overlay's root or in no overlay, so it keeps no name in use.
    Uncached,
    /// It may be a name that an overlay caches. The shell steps out of it for the refresh.
    Cached,
    /// The session has removed it from an overlay. The shell stays, since it could not return and
    /// `cd ..` still works from there. That keeps the names of its parents in use.
    Deleted,
}

fn locate_cwd(sandbox: &Sandbox, mounts: &SessionMounts, pid: i32) -> Cwd {
    // The kernel answers this from memory, so it does not block.
    let link =
        |view: Arc<View>| rustix::fs::readlinkat(&view.root, format!("proc/{pid}/cwd"), Vec::new()).ok();
    let Some(link) = sandbox.view().ok().and_then(link) else { return Cwd::Cached };
    let directory = Path::new(OsStr::from_bytes(link.as_bytes()));
    // A shell whose directory is missing waits in the placeholder, and must look for it again.
    if directory.ends_with(execd_shell::PLACEHOLDER) {
        return Cwd::Cached;
    }
    let mut workspaces = mounts.host_overlays().map(|(_, layer)| &layer.origin.workspace);
    if !workspaces.any(|workspace| directory.starts_with(workspace) && directory != workspace) {
        return Cwd::Uncached;
    }
    if link.as_bytes().ends_with(b" (deleted)") { Cwd::Deleted } else { Cwd::Cached }
}

/// Keeps running processes up to date: refreshes the `stale` sandbox, if there is one, and tells the
/// actor of the first host write after `generation`.
pub(super) fn follow_host_writes(
    actor: ActorRef<Message>,
    stale: Option<Arc<Sandbox>>,
    generation: u64,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        if let Some(sandbox) = stale {
            // The session stays stale, so its next work tries again and reports a failure.
            let _ = Box::pin(sandbox.refresh()).await;
            drop(sandbox);
            sleep(MIN_INTERVAL).await;
        }
        host_writes::after(generation).await;
        let _ = actor.cast(Message::HostWritten(generation));
    }))
}

impl Session {
    /// Catches up with edits that were made to the workspaces from outside the daemon. The other
    /// sessions on those workspaces do so before their next work.
    pub async fn refresh(&self) -> Result<(), Error> {
        self.check_workspaces().await?;
        for (_, layer) in self.mounts().host_overlays() {
            host_writes::record(&layer.origin.workspace);
        }
        match self.share().await?.sandbox {
            Some(_) => Ok(()),
            None => Err(self.has_ended()),
        }
    }

    /// Refreshes a stale session for a command that is typed in a terminal.
    pub(crate) async fn refresh_if_stale(&self) {
        let summary = self.summary();
        if summary.mounts.is_stale(summary.fresh_generation) {
            let _ = timeout(TERMINAL_TIMEOUT, self.share()).await;
        }
    }

    /// Records that work in this session may have written to the host paths that it can change directly.
    pub fn record_host_writes(&self) {
        let mounts = self.mounts();
        let Some(plan) = &mounts.plan else { return };
        for workspace in plan.layout.workspaces.iter().filter(|one| one.access == Access::ReadWrite) {
            host_writes::record(&workspace.path);
        }
        for bind in plan.layout.binds.iter().filter(|bind| bind.writable) {
            host_writes::record(&bind.source);
        }
        if plan.key.sandbox_config.share_tmp {
            host_writes::record(Path::new("/tmp"));
        }
    }
}
