//! Drives a shell in a sandbox or on the host. Code, control and output each have their own channel.

mod launcher;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd_bwrap::Sandbox;
use execd_sys::process::{Exit, Process, StopScope, Tag};
use rustix::buffer::spare_capacity;
use rustix::net::SendFlags;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use self::launcher::Launcher;
use crate::Error;
use crate::driver::{Dialect, Driver, MainLoop, Order};
use crate::executor::ShellExecutor;
use crate::output::{Ending, Outcome, Output};
use crate::plain_code::Definitions;
use crate::saved_state::SavedState;
use crate::script::Script;
use crate::spool::{ShellFiles, Stream, Text};

/// Limits each step that the daemon asks for itself, such as saving the state. A shell that takes longer is replaced.
const INTERNAL_JOB_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPORT_BYTES: usize = 64;
/// The status of a run whose code the shell never reached. Shells give it to a program that cannot be executed.
const NOT_RUN: i32 = 126;
const NOT_RUN_MESSAGE: &str =
    "execd: the code was not run, because the shell failed before it; the next run gets a new shell\n";
/// The letters of `$-` that neither trace nor export what the driver does.
const PLAIN_OPTIONS: &str = "BCEHPTbcefhu";

/// One line from the shell's control socket.
enum Report {
    Ready,
    Refused(usize),
    Exit(i32),
    Saved,
}

/// Where a shell is in the protocol on its control socket.
#[derive(PartialEq)]
enum Phase {
    /// It has a job.
    Working,
    /// Its job is done, and it waits for `Order::Save`.
    Done,
    Saving,
    Ready,
    Gone,
}

pub struct Shell<E: ShellExecutor = Sandbox> {
    launcher: Arc<Launcher<E>>,
    driver: Driver,
    files: ShellFiles<E>,
    process: Process,
    /// The control socket. It is polled only for reading: polling for writing would wake the daemon at every byte that the shell reads.
    control: Receiver,
    /// Bytes from the control socket that have not been parsed yet.
    received: Vec<u8>,
    /// Marks the processes of its latest job.
    tag: Tag,
    phase: Phase,
    /// Whether its latest job may have changed the state that is saved.
    must_save: bool,
    /// Whether it has reported that it reached its latest job's code.
    has_reached_code: bool,
    has_stepped_out: bool,
    /// The state that it last saved or started from. The next saved state shares unchanged chunks with it.
    saved: Option<SavedState>,
    main_loop: MainLoop,
    /// Whether its next report will be that with which the full loop begins.
    is_changing_loop: bool,
    has_plain_options: bool,
    definitions: Definitions,
}

impl<E: ShellExecutor> Shell<E> {
    pub fn pid(&self) -> i32 {
        self.process.pid
    }

    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready && self.process.is_running()
    }

    /// Whether `settle` would have it save its state.
    pub fn must_save(&self) -> bool {
        self.must_save
    }

    /// The next report, or else how the shell ended. This is cancel safe.
    async fn report(&mut self) -> Result<Report, Option<Exit>> {
        let mut connected = true;
        let mut ended = None;
        loop {
            if let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=end).collect();
                let report = match *String::from_utf8_lossy(&line).split_whitespace().collect::<Vec<_>>() {
                    ["ready"] => {
                        self.has_reached_code = true;
                        Some(Report::Ready)
                    }
                    ["plain", code, ref proof @ ..] => {
                        self.has_reached_code = proof == ["ready"];
                        code.parse().ok().map(Report::Exit)
                    }
                    ["refused", index] => index.parse().ok().map(Report::Refused),
                    ["exit", code] => code.parse().ok().map(Report::Exit),
                    ["exit", code, options] => {
                        self.has_plain_options = options.chars().all(|option| PLAIN_OPTIONS.contains(option));
                        code.parse().ok().map(Report::Exit)
                    }
                    ["saved"] => Some(Report::Saved),
                    _ => None,
                };
                match report {
                    Some(_) if std::mem::take(&mut self.is_changing_loop) => continue,
                    Some(report) => {
                        if matches!(report, Report::Exit(_)) && self.phase == Phase::Working {
                            self.phase = if self.must_save { Phase::Done } else { Phase::Ready };
                        }
                        return Ok(report);
                    }
                    None => continue,
                }
            }
            if let Some(exit) = ended {
                return Err(exit);
            }
            if self.received.len() > MAX_REPORT_BYTES {
                self.received.clear();
            }
            // Subshells hold the socket too, so its end says nothing about the shell's.
            tokio::select! {
                biased;
                read = self.control.read_buf(&mut self.received), if connected => connected = matches!(read, Ok(1..)),
                exit = self.process.wait() => ended = Some(exit),
            }
            if ended.is_some() {
                // The runtime may not have noticed its last report yet.
                self.received.reserve(MAX_REPORT_BYTES);
                let _ = rustix::io::read(&self.control, spare_capacity(&mut self.received));
            }
        }
    }

    async fn send_job(&mut self, order: Order, job: String, must_save: bool) -> io::Result<()> {
        if must_save && !self.files.has_written(Text::Save) {
            self.files.write(Text::Save, self.driver.save()).await?;
        }
        self.files.write(Text::Job, job).await?;
        self.phase = Phase::Working;
        self.must_save = must_save;
        self.has_reached_code = false;
        if matches!(order, Order::Job) && self.main_loop == MainLoop::Plain {
            self.main_loop = MainLoop::Full;
            self.is_changing_loop = true;
            self.send_order(order)?;
        }
        self.send_order(order)
    }

    /// The socket is never full, since at most two orders are unanswered.
    fn send_order(&self, order: Order) -> io::Result<()> {
        Ok(rustix::net::send(&self.control, order.line(), SendFlags::NOSIGNAL).map(drop)?)
    }

    /// Makes the files of its first run ahead of time. That run reports any failure.
    pub async fn prepare_first_run(&mut self) {
        let _ = self.files.make_fifo(Stream::Stdout);
        let _ = self.files.write(Text::Job, "\n").await;
    }

    /// Starts a run on a ready shell. Whatever this returns, `settle` must follow.
    pub async fn begin(&mut self, script: &mut Script) -> Result<(Output, oneshot::Sender<Outcome>), Error> {
        if let Some(stdin) = &mut script.stdin {
            self.files.write(Text::Stdin, std::mem::take(stdin)).await?;
        }
        let stderr = script.separate_stderr.then(|| self.files.fifo(Stream::Stderr)).transpose()?;
        let output = Output::from_readers(self.files.fifo(Stream::Stdout)?, stderr);
        self.tag = self.launcher.new_tag();
        let must_save = script.has_conditions() || self.definitions.may_change_state(&script.code);
        let (order, job) = if must_save
            || script.stdin.is_some()
            || self.main_loop == MainLoop::SingleUse
            || !self.has_plain_options
        {
            (Order::Job, self.driver.job(script, self.tag))
        } else {
            (
                Order::Plain { separate_stderr: script.separate_stderr },
                self.driver.plain_job(&script.code, self.tag),
            )
        };
        self.send_job(order, job, must_save).await?;
        if script.has_conditions() {
            match timeout(INTERNAL_JOB_TIMEOUT, self.report()).await {
                Ok(Ok(Report::Ready)) => {}
                Ok(Ok(Report::Refused(index))) => return Err(Error::Invalid(script.refusal(index))),
                _ => {
                    self.stop().await;
                    return Err(io::Error::other("the shell failed to take `cwd` and `envs`").into());
                }
            }
        }
        Ok(output)
    }

    /// Waits for the run's code to end. This is cancel safe.
    pub async fn finished(&mut self) -> Ending {
        loop {
            return match self.report().await {
                Ok(Report::Exit(0 | NOT_RUN)) | Err(Some(Exit::Code(0 | NOT_RUN)))
                    if !self.has_reached_code =>
                {
                    self.files.print(NOT_RUN_MESSAGE);
                    // Nothing that it saves now can be trusted. It exits when its socket closes.
                    self.phase = Phase::Gone;
                    self.must_save = false;
                    Ending::Exit(NOT_RUN)
                }
                Ok(Report::Exit(code)) | Err(Some(Exit::Code(code))) => Ending::Exit(code),
                Err(Some(Exit::Signal(signal))) => Ending::Signal(signal),
                Err(None) => Ending::Terminated,
                Ok(_) => continue,
            };
        }
    }

    /// Ends the shell and all that its latest run started. Jobs from earlier runs go on.
    pub async fn stop(&mut self) {
        self.phase = Phase::Gone;
        self.launcher.executor().stop(&self.process, StopScope::Run(self.tag)).await;
    }

    /// Waits until the shell is ready or gone. Returns the state that it saved on the way, if that changed.
    pub async fn settle(&mut self) -> Option<SavedState> {
        if matches!(self.phase, Phase::Working | Phase::Done) {
            let saved = async {
                loop {
                    if self.phase == Phase::Done {
                        self.phase = Phase::Saving;
                        // If this fails the shell has ended, which the next report says.
                        let _ = self.send_order(Order::Save);
                    }
                    match self.report().await {
                        Ok(Report::Saved) => return Phase::Ready,
                        Ok(_) if self.phase == Phase::Ready => return Phase::Ready,
                        Ok(_) => {}
                        Err(_) => return Phase::Gone,
                    }
                }
            };
            match timeout(INTERNAL_JOB_TIMEOUT, saved).await {
                Ok(phase) => self.phase = phase,
                Err(_) => self.abandon().await,
            }
        }
        if !std::mem::take(&mut self.must_save) {
            return None;
        }
        let mut saved_state = self.files.take_saved_state(self.saved.clone()).await;
        if let Some(saved_state) = &mut saved_state {
            saved_state.start_env = Some(self.launcher.env.clone());
            self.saved = Some(saved_state.clone());
        }
        if self.driver.dialect == Dialect::Bash {
            self.definitions = saved_state.clone().map_or(Definitions::Unknown, Definitions::Saved);
        }
        saved_state
    }

    /// Sends an unused shell into `workspace`, or into `saved_state`, without waiting
    /// for it. `settle` must follow.
    pub async fn enter_workspace(
        &mut self,
        workspace: &Path,
        saved_state: Option<&SavedState>,
    ) -> io::Result<()> {
        self.driver.workspace = workspace.into();
        let Some(saved_state) = saved_state else {
            return self.send_move(self.driver.enter_workspace()).await;
        };
        if self.driver.dialect == Dialect::Bash {
            self.definitions = Definitions::at_start(Some(saved_state), &self.launcher.env);
        }
        self.saved = Some(saved_state.clone());
        self.files.write(Text::Start, saved_state.followed_by(&self.driver.after_restore())).await?;
        let work = self.driver.start_again(self.launcher.env.iter().flat_map(|(name, _)| name.to_str()));
        self.send_job(Order::Job, self.driver.internal_job(&work), false).await
    }

    /// Sends `work` that changes only the shell's directory. It needs no guards where plain code needs none.
    async fn send_move(&mut self, work: String) -> io::Result<()> {
        if self.has_plain_options && self.has_no_traps() {
            self.send_job(Order::Internal, self.driver.plain_internal_job(&work), false).await
        } else {
            self.send_job(Order::Job, self.driver.internal_job(&work), false).await
        }
    }

    /// Whether an internal job is sure to run no code of the user's.
    pub fn has_no_traps(&self) -> bool {
        !self.definitions.may_change_state("true")
    }

    /// Moves a ready shell to `/` until `step_in`, so that it keeps no mount busy. `settle` waits for the move.
    pub async fn step_out(&mut self) {
        if !std::mem::replace(&mut self.has_stepped_out, true) {
            self.begin_internal_job(self.driver.step_out()).await;
        }
    }

    /// Moves the shell back to the path that it left. If no directory is there now, it goes to
    /// an empty placeholder. Either way `PWD` and `OLDPWD` stay as they were.
    pub async fn step_in(&mut self) {
        self.settle().await;
        if std::mem::take(&mut self.has_stepped_out) {
            self.files.make_placeholder();
            self.begin_internal_job(self.driver.step_in()).await;
            self.settle().await;
        }
    }

    async fn begin_internal_job(&mut self, work: String) {
        if !self.is_ready() || self.send_move(work).await.is_err() {
            self.abandon().await;
        }
    }

    /// Ends only the shell. The new tag spares the background jobs of its last run.
    async fn abandon(&mut self) {
        self.tag = self.launcher.new_tag();
        self.stop().await;
    }
}
