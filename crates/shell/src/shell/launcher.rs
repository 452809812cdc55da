//! Starts shells, anew or from a saved state.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use execd_bwrap::Sandbox;
use execd_sys::process::{ProcessSpec, Tag};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use tokio::net::unix::pipe::Receiver;

use super::{Phase, Shell};
use crate::driver::{Dialect, Driver, MainLoop};
use crate::executor::{ShellExecutor, ShellGroup};
use crate::plain_code::Definitions;
use crate::saved_state::{SavedState, StartEnv};
use crate::spool::{PLACEHOLDER, ShellFiles, Text};

/// Starts the shells of one session.
pub struct Launcher<E: ShellExecutor = Sandbox> {
    executor: Arc<E>,
    pub program: PathBuf,
    pub env: StartEnv,
    /// Shared by all launchers whose shells use the same spool.
    serials: Arc<AtomicU64>,
}

impl Launcher {
    /// Starts another group of shells in the same sandbox.
    pub fn for_group(&self, env: Vec<(OsString, OsString)>) -> Launcher<ShellGroup> {
        let group = ShellGroup::in_sandbox(self.executor.clone());
        Launcher { serials: self.serials.clone(), ..Launcher::new(group, self.program.clone(), env) }
    }
}

impl<E: ShellExecutor> Launcher<E> {
    pub fn new(executor: E, program: PathBuf, env: impl Into<StartEnv>) -> Self {
        Self { executor: Arc::new(executor), program, env: env.into(), serials: Arc::default() }
    }

    pub fn executor(&self) -> &Arc<E> {
        &self.executor
    }

    pub(crate) fn dialect(&self) -> Dialect {
        if self.program.file_name().is_some_and(|name| name == "bash") {
            Dialect::Bash
        } else {
            Dialect::Posix
        }
    }

    fn serial(&self) -> u64 {
        self.serials.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn new_tag(&self) -> Tag {
        self.executor.tag(self.serial())
    }

    /// A shell that is ready for a run, started from `saved_state` unless that breaks it.
    /// A `single_use` shell exits when its run does.
    pub async fn resume(
        self: &Arc<Self>,
        workspace: &Path,
        saved_state: Option<&SavedState>,
        single_use: bool,
    ) -> io::Result<Shell<E>> {
        for saved_state in saved_state.map(Some).into_iter().chain([None]) {
            let mut shell = self.start(workspace, saved_state, single_use).await?;
            shell.settle().await;
            if shell.is_ready() {
                return Ok(shell);
            }
            if saved_state.is_some() {
                tracing::warn!("a shell does not start with its saved state, so it starts without");
            }
        }
        Err(io::Error::other(format!("the shell {:?} does not start", self.program)))
    }

    /// As `resume`, without waiting for it. `settle` must follow.
    pub async fn start(
        self: &Arc<Self>,
        workspace: &Path,
        saved_state: Option<&SavedState>,
        single_use: bool,
    ) -> io::Result<Shell<E>> {
        let executor = self.executor();
        let serial = self.serial();
        let is_bash = self.dialect() == Dialect::Bash;
        let driver = Driver {
            dialect: self.dialect(),
            files: executor.inbound().path.join(serial.to_string()),
            state_file: executor.outbound().path.join(serial.to_string()),
            workspace: workspace.into(),
            placeholder: executor.inbound().path.join(PLACEHOLDER),
        };
        let mut files = ShellFiles::new(executor.clone(), serial);
        // A saved state holds the whole environment, and leaves out what was unset.
        let (start, env) = match saved_state {
            Some(saved_state) => (saved_state.followed_by(&driver.after_restore()), &[][..]),
            None => (driver.enter_workspace().into(), &*self.env),
        };
        files.write(Text::Start, start).await?;

        let (control, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        rustix::io::ioctl_fionbio(&control, true)?;
        let definitions =
            if is_bash { Definitions::at_start(saved_state, &self.env) } else { Definitions::Unknown };
        let main_loop = match definitions {
            _ if single_use => MainLoop::SingleUse,
            Definitions::None => MainLoop::Plain,
            _ => MainLoop::Full,
        };
        let name = if is_bash { "bash" } else { "sh" };
        let argv =
            vec![self.program.clone().into(), "-c".into(), driver.command(main_loop).into(), name.into()];
        let fds = vec![(driver.control_fd(), theirs)];
        let spec = ProcessSpec { env: env.iter().cloned().collect(), fds, ..ProcessSpec::new(argv) };
        let process = executor.spawn(spec).await?;
        let control = Receiver::from_owned_fd_unchecked(control)?;
        let tag = executor.tag(serial);
        Ok(Shell {
            launcher: self.clone(),
            driver,
            files,
            process,
            control,
            received: Vec::new(),
            tag,
            phase: Phase::Working,
            must_save: false,
            has_reached_code: false,
            has_stepped_out: false,
            saved: saved_state.cloned(),
            main_loop,
            is_changing_loop: false,
            has_plain_options: false,
            definitions,
        })
    }
}
