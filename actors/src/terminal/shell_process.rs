//! One shell of a terminal, from its start to its exit, and the task that moves its bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_sys::process::terminal::JobControl;
use nix::sys::signal::Signal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::output::{ShellRecording, TerminalOutput};
use super::process::Process;
use super::streams::{Mode, Streams};
use crate::error::Error;
use crate::session::Session;

/// How far the holder may get ahead of the shell. Below this, a signal overtakes unread input.
const UNREAD_INPUT_BYTES: u32 = 1 << 20;
/// The least that a piece of input counts as, since queueing it takes memory too.
const INPUT_OVERHEAD_BYTES: usize = 64;
/// An exiting shell closes its input a moment before its exit can be seen. That is no failure.
const EXIT_GRACE: Duration = Duration::from_millis(250);

type Input = (Vec<u8>, OwnedSemaphorePermit);

enum Control {
    Resize { columns: u16, rows: u16 },
    Signal(Signal),
}

/// After the shell's exit, whatever is sent to it is ignored.
pub struct ShellProcess {
    pub mode: Mode,
    started: watch::Receiver<Option<Result<(), String>>>,
    pub(super) recording: ShellRecording,
    input: mpsc::UnboundedSender<Input>,
    input_room: Arc<Semaphore>,
    /// The sender is dropped when the control has been applied.
    controls: mpsc::Sender<(Control, oneshot::Sender<()>)>,
}

impl ShellProcess {
    pub(super) fn start(
        mode: Mode,
        start: impl Future<Output = Result<(Streams, Process), Error>> + Send + 'static,
        session: Option<Session>,
        recording: ShellRecording,
        output: watch::Sender<TerminalOutput>,
        deleted: CancellationToken,
    ) -> Arc<Self> {
        let (announce, started) = watch::channel(None);
        let (input, input_queue) = mpsc::unbounded_channel();
        let (controls, control_queue) = mpsc::channel(1);
        let input_room = Arc::new(Semaphore::new(UNREAD_INPUT_BYTES as usize));
        let shell =
            Arc::new(Self { mode, started, recording: recording.clone(), input, input_room, controls });
        let exit_guard = ExitGuard { recording: recording.clone(), output, code: -1 };
        tokio::spawn(async move {
            let (streams, process) = match start.await {
                Ok(started) => started,
                Err(error) => {
                    drop(exit_guard);
                    announce.send_replace(Some(Err(error.to_string())));
                    return;
                }
            };
            announce.send_replace(Some(Ok(())));
            let code = tokio::select! {
                biased;
                code = apply_controls(process, &streams, control_queue, deleted) => code,
                never = pass_input(&streams, input_queue, &recording, session) => never,
                never = pass_output(&streams, &recording) => never,
            };
            for (stream, bytes) in streams.leftovers() {
                recording.append(stream, bytes.into()).await;
            }
            exit_guard.conclude(code);
        });
        shell
    }

    pub(super) async fn started(&self) -> Result<(), String> {
        let result = self.started.clone().wait_for(Option::is_some).await.ok().and_then(|seen| seen.clone());
        result.unwrap_or_else(|| Err("the terminal's task failed".into()))
    }

    /// Queues `bytes`, and waits only if the shell is far behind.
    pub async fn write(&self, bytes: Vec<u8>) {
        let cost = u32::try_from(bytes.len() + INPUT_OVERHEAD_BYTES).unwrap_or(u32::MAX);
        if let Ok(room) = self.input_room.clone().acquire_many_owned(cost.min(UNREAD_INPUT_BYTES)).await {
            let _ = self.input.send((bytes, room));
        }
    }

    pub async fn resize(&self, columns: u16, rows: u16) {
        self.control(Control::Resize { columns, rows }).await;
    }

    /// Signals the foreground job. Names other than the five that end a job are ignored.
    pub async fn signal(&self, name: &str) {
        use Signal::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
        if let Ok(signal @ (SIGHUP | SIGINT | SIGKILL | SIGQUIT | SIGTERM)) = name.parse() {
            self.control(Control::Signal(signal)).await;
        }
    }

    /// Waits until it is applied, so that later input comes after it.
    async fn control(&self, control: Control) {
        let (applied, done) = oneshot::channel();
        let _ = self.controls.send((control, applied)).await;
        let _ = done.await;
    }
}

/// Tells the clients that the shell is gone, however its task ends.
struct ExitGuard {
    recording: ShellRecording,
    output: watch::Sender<TerminalOutput>,
    code: i32,
}

impl ExitGuard {
    fn conclude(mut self, code: i32) {
        self.code = code;
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        // Under one lock, so that a client who sees the exit and attaches again gets a new shell.
        self.output.send_modify(|output| {
            self.recording.finish(self.code);
            output.shell = None;
            output.exited_at = Some(Instant::now());
        });
    }
}

/// Applies controls until the shell exits, and returns its code.
async fn apply_controls(
    mut process: Process,
    streams: &Streams,
    mut control_queue: mpsc::Receiver<(Control, oneshot::Sender<()>)>,
    deleted: CancellationToken,
) -> i32 {
    loop {
        tokio::select! {
            code = process.wait() => return code,
            () = deleted.cancelled() => {
                process.control(JobControl::HangUp).await;
                return process.wait().await;
            }
            Some((control, _applied)) = control_queue.recv() => match control {
                Control::Resize { columns, rows } => streams.resize(columns, rows),
                Control::Signal(signal) => process.control(JobControl::Signal(signal as i32)).await,
            },
        }
    }
}

async fn pass_input<Never>(
    streams: &Streams,
    mut input_queue: mpsc::UnboundedReceiver<Input>,
    recording: &ShellRecording,
    session: Option<Session>,
) -> Never {
    while let Some((bytes, _room)) = input_queue.recv().await {
        // The end of a line starts a command, which must see what the daemon has written.
        if let Some(session) = session.as_ref().filter(|_| memchr::memchr2(b'\r', b'\n', &bytes).is_some()) {
            session.refresh_if_stale().await;
        }
        if let Err(error) = streams.write(&bytes).await {
            tokio::time::sleep(EXIT_GRACE).await;
            while input_queue.try_recv().is_ok() {}
            recording.send_notice(format!("cannot write to the shell's input: {error}"));
        }
    }
    std::future::pending().await
}

async fn pass_output<Never>(streams: &Streams, recording: &ShellRecording) -> Never {
    loop {
        recording.wait_for_live_cursor().await;
        let (stream, bytes) = streams.read().await;
        recording.append(stream, bytes.into()).await;
    }
}
