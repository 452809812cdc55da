//! Lends a session's main shell to one task at a time. Other tasks get a spare shell.
//!
//! The session's actor keeps a `MainShell`. A task works with a `ShellLease`, and gives it back.

use std::io;
use std::path::Path;
use std::sync::Arc;

use execd_bwrap::Sandbox;

use crate::executor::ShellExecutor;
use crate::saved_state::SavedState;
use crate::shell::{Launcher, Shell};

enum ShellState<E: ShellExecutor> {
    /// `None` if the shell has ended. The next run starts another.
    Idle(Option<Box<Shell<E>>>),
    /// It is lent out. A run that arrives now overlaps, and gets a spare shell.
    Busy(LeaseId),
    /// Its run is over or being stopped. New work waits, so that it sees the state that the run left.
    Saving,
}

/// Tells the leases of one session apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LeaseId(u64);

/// The shell whose state carries over from one run of a session to the next.
pub struct MainShell<E: ShellExecutor = Sandbox> {
    state: ShellState<E>,
    saved_state: Option<SavedState>,
    lease_count: u64,
}

/// What a lease reports to the actor that lent it.
pub enum LeaseEnd<E: ShellExecutor = Sandbox> {
    /// The main shell is back. A spare shell is never returned.
    Returned(ReturnedShell<E>),
    /// The task that held the lease panicked. Nothing watches its processes, so the session must end.
    Panicked,
}

/// The argument of `MainShell::take_back`.
pub struct ReturnedShell<E: ShellExecutor = Sandbox> {
    shell: Option<Box<Shell<E>>>,
    saved_state: Option<SavedState>,
}

impl<E: ShellExecutor> MainShell<E> {
    /// Without a `shell`, the first run starts one.
    pub fn new(shell: impl Into<Option<Shell<E>>>, saved_state: Option<SavedState>) -> Self {
        Self { state: ShellState::Idle(shell.into().map(Box::new)), saved_state, lease_count: 0 }
    }

    /// Whether it is idle but not ready for a run, as a shell is that has only just been spawned.
    pub fn is_starting(&self) -> bool {
        matches!(&self.state, ShellState::Idle(Some(shell)) if !shell.is_ready())
    }

    /// While this is true, the actor must hold new work back.
    pub fn is_saving(&self) -> bool {
        matches!(self.state, ShellState::Saving)
    }

    /// Lends the main shell if it is idle, and otherwise a spare. A new shell starts in `directory`.
    pub fn lend(
        &mut self,
        launcher: Arc<Launcher<E>>,
        directory: Arc<Path>,
        on_end: impl FnOnce(LeaseEnd<E>) + Send + Sync + 'static,
    ) -> ShellLease<E> {
        let mut lease = self.lend_spare(launcher, directory, on_end);
        if let ShellState::Idle(shell) = &mut self.state {
            lease.shell = shell.take();
            lease.is_main = true;
            self.state = ShellState::Busy(lease.id);
        }
        lease
    }

    /// A spare shell starts from the last saved state, and serves one run. Its changes to that state are dropped.
    pub fn lend_spare(
        &mut self,
        launcher: Arc<Launcher<E>>,
        directory: Arc<Path>,
        on_end: impl FnOnce(LeaseEnd<E>) + Send + Sync + 'static,
    ) -> ShellLease<E> {
        self.lease_count += 1;
        ShellLease {
            id: LeaseId(self.lease_count),
            is_main: false,
            launcher,
            directory,
            shell: None,
            saved_state: self.saved_state.clone(),
            on_end: Some(Box::new(on_end)),
        }
    }

    /// Notes that `lease` will come back soon. It has no effect unless that lease has the main shell
    /// now, so it may also arrive after `take_back`.
    pub fn mark_saving(&mut self, lease: LeaseId) {
        if matches!(self.state, ShellState::Busy(holder) if holder == lease) {
            self.state = ShellState::Saving;
        }
    }

    pub fn take_back(&mut self, returned: ReturnedShell<E>) {
        self.state = ShellState::Idle(returned.shell);
        self.saved_state = returned.saved_state;
    }
}

/// The use of a session's main shell, or of a spare one. `run.rs` runs code on it.
pub struct ShellLease<E: ShellExecutor = Sandbox> {
    id: LeaseId,
    is_main: bool,
    launcher: Arc<Launcher<E>>,
    directory: Arc<Path>,
    shell: Option<Box<Shell<E>>>,
    saved_state: Option<SavedState>,
    /// `None` once it has been called.
    on_end: Option<Box<dyn FnOnce(LeaseEnd<E>) + Send + Sync>>,
}

impl<E: ShellExecutor> ShellLease<E> {
    pub fn id(&self) -> LeaseId {
        self.id
    }

    pub fn executor(&self) -> &Arc<E> {
        self.launcher.executor()
    }

    /// `None` if the shell has ended, or is a spare that has not started.
    pub fn shell(&mut self) -> Option<&mut Shell<E>> {
        self.shell.as_deref_mut()
    }

    pub fn saved_state(&self) -> Option<&SavedState> {
        self.saved_state.as_ref()
    }

    /// Forgets the shell. The next one starts from the saved state.
    pub fn discard_shell(&mut self) {
        self.shell = None;
    }

    /// Takes another shell and saved state in place of its own.
    pub fn replace(&mut self, shell: Option<Shell<E>>, saved_state: Option<SavedState>) {
        self.shell = shell.map(Box::new);
        self.saved_state = saved_state;
    }

    /// The shell, which is started from the saved state if it has ended or never began.
    pub async fn ready_shell(&mut self) -> io::Result<&mut Shell<E>> {
        let shell = match self.shell.take().filter(|shell| shell.is_ready()) {
            Some(shell) => shell,
            None => {
                let is_single_use = !self.is_main;
                Box::new(
                    self.launcher.resume(&self.directory, self.saved_state.as_ref(), is_single_use).await?,
                )
            }
        };
        Ok(self.shell.insert(shell))
    }

    /// Waits until the shell is ready or gone, keeps any state that it saved, and gives it back.
    pub async fn save_and_give_back(mut self) {
        if let Some(shell) = &mut self.shell
            && let Some(saved_state) = shell.settle().await
        {
            self.saved_state = Some(saved_state);
        }
        self.give_back();
    }

    /// Returns the main shell to its actor. A shell that is not ready is dropped instead.
    pub fn give_back(mut self) {
        self.report_return();
    }

    fn report_return(&mut self) {
        if let Some(on_end) = self.on_end.take().filter(|_| self.is_main) {
            let shell = self.shell.take().filter(|shell| shell.is_ready());
            on_end(LeaseEnd::Returned(ReturnedShell { shell, saved_state: self.saved_state.take() }));
        }
    }
}

/// The actor also hears of a lease whose task panics, returns early or is dropped.
impl<E: ShellExecutor> Drop for ShellLease<E> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.report_return();
        } else if let Some(on_end) = self.on_end.take() {
            on_end(LeaseEnd::Panicked);
        }
    }
}
