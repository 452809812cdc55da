//! One shell of a terminal, from its start to its exit, and the task that moves its bytes.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use execd_sys::process::terminal::JobControl;
use nix::sys::signal::Signal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::attachment::Event;
use super::process::Process;
use super::record::Record;
use super::streams::{Mode, Streams};
use crate::error::Error;
use crate::session::Session;

/// How far the shell may get ahead of the holder.
const UNREAD_CHUNKS: usize = 8;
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

#[derive(Clone, Copy)]
pub(super) struct Exit {
    pub code: i32,
    /// Where this shell's output ends.
    pub offset: u64,
}

/// After the shell's exit, whatever is sent to it is ignored.
pub struct ShellProcess {
    pub mode: Mode,
    started: watch::Receiver<Option<Result<(), String>>>,
    exit: OnceLock<Exit>,
    input: mpsc::UnboundedSender<Input>,
    input_room: Arc<Semaphore>,
    /// The sender is dropped when the control has been applied.
    controls: mpsc::Sender<(Control, oneshot::Sender<()>)>,
}

impl ShellProcess {
    pub(super) fn begin(
        mode: Mode,
        start: impl Future<Output = Result<(Streams, Process), Error>> + Send + 'static,
        session: Option<Session>,
        record: watch::Sender<Record>,
        deleted: CancellationToken,
    ) -> Arc<Self> {
        let (announce, started) = watch::channel(None);
        let ((input, typed), (controls, asked)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let input_room = Arc::new(Semaphore::new(UNREAD_INPUT_BYTES as usize));
        let life = Arc::new(Self { mode, started, exit: OnceLock::new(), input, input_room, controls });
        let exit_guard = ExitGuard { life: life.clone(), record: record.clone(), code: -1 };
        tokio::spawn(async move {
            let (streams, process) = match start.await {
                Ok(started) => started,
                Err(error) => {
                    drop(exit_guard);
                    return drop(announce.send(Some(Err(error.to_string()))));
                }
            };
            announce.send_replace(Some(Ok(())));
            let code = tokio::select! {
                biased;
                code = oversee(process, &streams, asked, deleted) => code,
                never = pass_input(&streams, typed, &record, session) => never,
                never = pass_output(&streams, &record) => never,
            };
            for (channel, bytes) in streams.leftovers() {
                record.send_modify(|record| record.append(channel, bytes, None));
            }
            exit_guard.conclude(code);
        });
        life
    }

    pub(super) async fn started(&self) -> Result<(), String> {
        let verdict = self.started.clone().wait_for(Option::is_some).await.ok().and_then(|seen| seen.clone());
        verdict.unwrap_or_else(|| Err("the terminal's task failed".into()))
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        self.exit.get().copied()
    }

    /// Queues `bytes`, and waits only if the shell is far behind.
    pub async fn write(&self, bytes: Vec<u8>) {
        let cost = u32::try_from(bytes.len() + INPUT_OVERHEAD_BYTES).unwrap_or(u32::MAX);
        if let Ok(room) = self.input_room.clone().acquire_many_owned(cost.min(UNREAD_INPUT_BYTES)).await {
            drop(self.input.send((bytes, room)));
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
        drop(self.controls.send((control, applied)).await);
        drop(done.await);
    }
}

/// Tells the clients that the shell is gone, however its task ends.
struct ExitGuard {
    life: Arc<ShellProcess>,
    record: watch::Sender<Record>,
    code: i32,
}

impl ExitGuard {
    fn conclude(mut self, code: i32) {
        self.code = code;
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        self.record.send_modify(|record| {
            self.life.exit.get_or_init(|| Exit { code: self.code, offset: record.end() });
            record.note_exit(self.code);
        });
    }
}

/// Applies controls until the shell exits, and returns its code.
async fn oversee(
    mut process: Process,
    streams: &Streams,
    mut asked: mpsc::Receiver<(Control, oneshot::Sender<()>)>,
    deleted: CancellationToken,
) -> i32 {
    loop {
        tokio::select! {
            code = process.wait() => return code,
            () = deleted.cancelled() => {
                process.control(JobControl::HangUp).await;
                return process.wait().await;
            }
            Some((control, _applied)) = asked.recv() => match control {
                Control::Resize { columns, rows } => streams.resize(columns, rows),
                Control::Signal(signal) => process.control(JobControl::Signal(signal as i32)).await,
            },
        }
    }
}

async fn pass_input<Never>(
    streams: &Streams,
    mut typed: mpsc::UnboundedReceiver<Input>,
    record: &watch::Sender<Record>,
    session: Option<Session>,
) -> Never {
    while let Some((bytes, _room)) = typed.recv().await {
        // The end of a line starts a command, which must see what the daemon has written.
        if let Some(session) = session.as_ref().filter(|_| memchr::memchr2(b'\r', b'\n', &bytes).is_some()) {
            session.refresh_if_stale().await;
        }
        if let Err(error) = streams.write(&bytes).await {
            tokio::time::sleep(EXIT_GRACE).await;
            while typed.try_recv().is_ok() {}
            let message = format!("cannot write to the shell's input: {error}");
            record.borrow().tell_holder((Event::InputFailed(message), None));
        }
    }
    std::future::pending().await
}

async fn pass_output<Never>(streams: &Streams, record: &watch::Sender<Record>) -> Never {
    let unread = Arc::new(Semaphore::new(UNREAD_CHUNKS));
    loop {
        let room = unread.clone().acquire_owned().await.ok();
        let (channel, bytes) = streams.read().await;
        record.send_modify(|record| record.append(channel, bytes, room));
    }
}
