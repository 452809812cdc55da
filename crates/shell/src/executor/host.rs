//! The host as a place for one session's shells.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use execd_bwrap::{Program, Spool};
use execd_sys::IoContext;
use execd_sys::process::host::{self, HostProgram};
use execd_sys::process::{Process, Tag, own_ids};
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Pid, test_kill_process_group};
use tempfile::TempDir;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::Executor;

/// It is in memory, and isolated sessions have their own.
const PREFERRED_PLACE: &str = "/dev/shm";
const PREFIX: &str = ".execd-shell-";
/// More than a session will ever use.
const MOST_SERIALS: u64 = 1 << 32;

pub struct HostExecutor {
    _directory: TempDir,
    /// Locked for as long as it is in use.
    spool: Spool,
    /// Other sessions and other daemons share the host, so tags start at a random point.
    first_tag: u64,
    /// Those that run, or whose background jobs do.
    shells: Mutex<Vec<Process>>,
}

impl HostExecutor {
    /// This blocks.
    pub fn create(fallback: &Path) -> io::Result<Self> {
        let mut private = tempfile::Builder::new();
        private.prefix(PREFIX).permissions(Permissions::from_mode(0o700));
        let directory = private
            .tempdir_in(PREFERRED_PLACE)
            .or_else(|_| private.tempdir_in(fallback))
            .context(format_args!("make a directory in {PREFERRED_PLACE} or {fallback:?}"))?;
        let handle = File::open(directory.path())?;
        // Without locks, as on some network filesystems, no one can take it for abandoned either.
        let _ = handle.try_lock();
        Ok(Self {
            spool: Spool { handle: handle.into(), path: directory.path().into() },
            _directory: directory,
            first_tag: Uuid::new_v4().as_u64_pair().1,
            shells: Mutex::default(),
        })
    }

    /// Removes the directories of daemons that were killed. This blocks.
    pub fn remove_abandoned(fallback: &Path) {
        let entries = [Path::new(PREFERRED_PLACE), fallback].into_iter().flat_map(fs::read_dir).flatten();
        for entry in entries.flatten() {
            // An empty one may be another daemon's, which is about to lock it.
            if entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.metadata().is_ok_and(|meta| meta.is_dir() && meta.uid() == own_ids().0)
                && fs::read_dir(entry.path()).is_ok_and(|mut files| files.next().is_some())
                && File::open(entry.path()).is_ok_and(|handle| handle.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    /// False once a run or a cleaner has removed the directory.
    pub fn is_intact(&self) -> bool {
        rustix::fs::fstat(&self.spool.handle).is_ok_and(|stat| stat.st_nlink > 0)
    }

    fn shells(&self) -> MutexGuard<'_, Vec<Process>> {
        self.shells.lock()
    }

    /// Ends the shells and their background jobs, except those that have left with `setsid`.
    pub async fn clear(&self) {
        let shells = std::mem::take(&mut *self.shells());
        host::stop_shells(shells, self.tag(0)..=self.tag(MOST_SERIALS)).await;
    }
}

impl Executor for HostExecutor {
    fn inbound(&self) -> &Spool {
        &self.spool
    }

    fn outbound(&self) -> &Spool {
        &self.spool
    }

    fn tag(&self, serial: u64) -> Tag {
        Tag::on_host(self.first_tag, serial)
    }

    async fn spawn(&self, program: Program, fds: Vec<OwnedFd>) -> io::Result<Process> {
        let program = HostProgram {
            program: program.argv.first().map(Into::into).unwrap_or_default(),
            argv: program.argv,
            env: program.env.into_iter().collect(),
            fds: program.fd_numbers.into_iter().zip(fds).collect(),
            ..HostProgram::default()
        };
        let shell = spawn_blocking(|| program.start()).await??;
        let mut shells = self.shells();
        shells.retain(|shell| {
            Pid::from_raw(shell.pid).is_some_and(|group| test_kill_process_group(group).is_ok())
        });
        shells.push(shell.clone());
        Ok(shell)
    }

    async fn stop(&self, tag: Tag, shell: &Process) {
        host::stop_run(tag, shell).await;
    }
}
