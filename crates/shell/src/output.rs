//! A run's output and outcome, pulled straight from its pipes.
//!
//! Nothing is buffered between the pipes and the reader, so a slow reader slows the writer.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

const CHUNK_BYTES: usize = 64 << 10;
/// How long a stream outlasts its code if a pipe is still held: enough for the `tee` in
/// `exec > >(tee log)` to pass on the last lines.
const LINGER: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StopReason {
    Timeout,
    Interrupted,
    Quota,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Exit(i32),
    /// Something other than the daemon killed the shell.
    Signal(i32),
    Stopped(StopReason),
    /// The sandbox went away under the run.
    Terminated,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub ending: Ending,
    pub finished_at: SystemTime,
    /// Whether it failed after the kernel had killed a process for passing the memory limit.
    pub out_of_memory: bool,
}

impl From<Ending> for Outcome {
    fn from(ending: Ending) -> Self {
        Self { ending, finished_at: SystemTime::now(), out_of_memory: false }
    }
}

#[derive(Debug)]
pub enum OutputEvent {
    Stdout(Bytes),
    Stderr(Bytes),
    /// Always last.
    Finished(Outcome),
}

/// Dropping this before `Finished` tells the run that its reader has gone.
pub struct Output {
    stdout: Reader,
    stderr: Reader,
    outcome: oneshot::Receiver<Outcome>,
    /// Set when the code has ended, with the time until which its pipes may still be written.
    lingering: Option<(Outcome, Instant)>,
    /// Filled after that.
    ending: VecDeque<OutputEvent>,
}

impl Output {
    pub fn new(stdout: pipe::Receiver, stderr: Option<pipe::Receiver>) -> (Self, oneshot::Sender<Outcome>) {
        Self::from_readers(Reader::new(stdout, None), stderr.map(|pipe| Reader::new(pipe, None)))
    }

    pub(super) fn from_readers(stdout: Reader, stderr: Option<Reader>) -> (Self, oneshot::Sender<Outcome>) {
        let (finish, outcome) = oneshot::channel();
        (
            Self {
                stdout,
                stderr: stderr.unwrap_or_default(),
                outcome,
                lingering: None,
                ending: VecDeque::new(),
            },
            finish,
        )
    }

    /// Returns `None` after `Finished`. This is cancel safe.
    pub async fn next(&mut self) -> Option<OutputEvent> {
        if !self.outcome.is_terminated() {
            // The outcome goes first, so that a background writer cannot keep the stream open.
            let outcome = tokio::select! {
                biased;
                outcome = &mut self.outcome => outcome.unwrap_or_else(|_| Ending::Terminated.into()),
                Some(event) = read_either(&mut self.stdout, &mut self.stderr) => return Some(event),
            };
            self.lingering = Some((outcome, Instant::now() + LINGER));
        }
        if let Some((_, deadline)) = self.lingering {
            if (self.stdout.has_writers() || self.stderr.has_writers())
                && Instant::now() < deadline
                && let Ok(Some(event)) =
                    timeout_at(deadline, read_either(&mut self.stdout, &mut self.stderr)).await
            {
                return Some(event);
            }
            self.ending.extend(self.stdout.pending().map(OutputEvent::Stdout));
            self.ending.extend(self.stderr.pending().map(OutputEvent::Stderr));
            self.ending.extend(self.lingering.take().map(|(outcome, _)| OutputEvent::Finished(outcome)));
        }
        self.ending.pop_front()
    }
}

/// `None` once both pipes are at their end.
async fn read_either(stdout: &mut Reader, stderr: &mut Reader) -> Option<OutputEvent> {
    tokio::select! {
        Some(bytes) = stdout.read() => Some(OutputEvent::Stdout(bytes)),
        Some(bytes) = stderr.read() => Some(OutputEvent::Stderr(bytes)),
        else => None,
    }
}

/// The reading end of one of a run's pipes.
#[derive(Default)]
pub(super) struct Reader {
    /// `None` once every writer has closed it.
    pipe: Option<pipe::Receiver>,
    /// Set once the pipe is closed at both ends, so that a FIFO can serve the next run.
    unused: Option<Arc<AtomicBool>>,
}

impl Reader {
    pub(super) fn new(pipe: pipe::Receiver, unused: Option<Arc<AtomicBool>>) -> Self {
        Self { pipe: Some(pipe), unused }
    }

    /// Closes a pipe that has no writer.
    fn close(&mut self) {
        self.pipe = None;
        if let Some(unused) = self.unused.take() {
            unused.store(true, Ordering::Release);
        }
    }

    async fn read(&mut self) -> Option<Bytes> {
        let chunk = read_chunk(self.pipe.as_ref()?).await;
        if chunk.is_none() {
            self.close();
        }
        chunk
    }

    fn has_writers(&self) -> bool {
        self.pipe.as_ref().is_some_and(|pipe| {
            let mut status = [PollFd::new(pipe, PollFlags::empty())];
            poll(&mut status, Some(&Timespec::default())) == Ok(0)
        })
    }

    /// What has been written up to now.
    fn pending(&mut self) -> Option<Bytes> {
        let pipe = self.pipe.as_ref()?;
        let mut bytes = Vec::with_capacity(
            rustix::io::ioctl_fionread(pipe).ok().filter(|count| *count > 0)?.try_into().ok()?,
        );
        rustix::io::read(pipe, spare_capacity(&mut bytes)).ok()?;
        Some(bytes.into())
    }
}

async fn read_chunk(pipe: &pipe::Receiver) -> Option<Bytes> {
    loop {
        pipe.readable().await.ok()?;
        tokio::task::consume_budget().await;
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        match pipe.try_read_buf(&mut bytes) {
            Ok(1..) => return Some(bytes.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return None,
        }
    }
}

impl Drop for Reader {
    /// A process that outlives its run may go on writing. Closing the pipe would kill it.
    fn drop(&mut self) {
        match self.pipe.take_if(|pipe| rustix::io::read(&*pipe, &mut [0]) != Ok(0)) {
            Some(pipe) => pipe.into_nonblocking_fd().into_iter().for_each(execd_sys::process::host::drain),
            None => self.close(),
        }
    }
}
