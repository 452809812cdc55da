//! A run's output and outcome, pulled straight from its pipes.
//!
//! Nothing is buffered between the pipes and the reader, so a slow reader slows the writer.

use std::collections::VecDeque;
use std::io;
use std::time::SystemTime;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

const CHUNK_BYTES: usize = 64 << 10;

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
    stdout: Pipe,
    stderr: Pipe,
    outcome: oneshot::Receiver<Outcome>,
    /// Filled when the run ends.
    ending: VecDeque<OutputEvent>,
}

impl Output {
    pub fn new(stdout: pipe::Receiver, stderr: Option<pipe::Receiver>) -> (Self, oneshot::Sender<Outcome>) {
        let (finish, outcome) = oneshot::channel();
        (Self { stdout: Pipe(Some(stdout)), stderr: Pipe(stderr), outcome, ending: VecDeque::new() }, finish)
    }

    /// Returns `None` after `Finished`. This is cancel safe.
    pub async fn next(&mut self) -> Option<OutputEvent> {
        if !self.outcome.is_terminated() {
            let (stdout, stderr) = (&mut self.stdout, &mut self.stderr);
            let either = async {
                tokio::select! {
                    bytes = stdout.read() => OutputEvent::Stdout(bytes),
                    bytes = stderr.read() => OutputEvent::Stderr(bytes),
                }
            };
            // The outcome goes first, so that a background writer cannot keep the stream open.
            let outcome = tokio::select! {
                biased;
                outcome = &mut self.outcome => outcome.unwrap_or_else(|_| Ending::Terminated.into()),
                event = either => return Some(event),
            };
            self.ending.extend(self.stdout.pending().map(OutputEvent::Stdout));
            self.ending.extend(self.stderr.pending().map(OutputEvent::Stderr));
            self.ending.push_back(OutputEvent::Finished(outcome));
        }
        self.ending.pop_front()
    }
}

/// `None` once every writer has closed it.
struct Pipe(Option<pipe::Receiver>);

impl Pipe {
    /// Waits for ever at the end of the pipe: it is the outcome that ends a run.
    async fn read(&mut self) -> Bytes {
        if let Some(pipe) = &self.0
            && let Some(bytes) = read_chunk(pipe).await
        {
            return bytes;
        }
        self.0 = None;
        std::future::pending().await
    }

    /// What has been written up to now.
    fn pending(&mut self) -> Option<Bytes> {
        let pipe = self.0.as_ref()?;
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

impl Drop for Pipe {
    /// A process that outlives its run may go on writing. Closing the pipe would kill it.
    fn drop(&mut self) {
        let Some(pipe) = self.0.take().filter(|pipe| rustix::io::read(pipe, &mut [0]) != Ok(0)) else {
            return;
        };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { while read_chunk(&pipe).await.is_some() {} });
        }
    }
}
