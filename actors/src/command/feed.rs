//! A command's output, kept so that a reader can leave and come back.
//!
//! All output goes into two logs. The newest reader is also handed it directly, and sets the pace.
//! Any other reader follows the logs, so a dead connection cannot stall the one that replaces it.

use std::path::Path;

use bytes::Bytes;
use execd_shell::log::Log;
use execd_shell::{Ending, Outcome, Output, OutputEvent};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

const CHUNK_BYTES: u64 = 64 << 10;
/// One for the next chunk, and one for what each pipe holds when the process ends.
const SPARE_SLOTS: usize = 3;
const TAP_SLOTS: usize = SPARE_SLOTS + 2;

/// How many bytes of standard output and of standard error come before a point.
pub type Offsets = [u64; 2];

#[derive(Clone)]
struct Tap {
    chunks: mpsc::Sender<(usize, Bytes)>,
    replaced: CancellationToken,
}

struct Progress {
    /// `None` once they are discarded.
    logs: Option<[Log; 2]>,
    ends: Offsets,
    tap: Option<Tap>,
    outcome: Option<Outcome>,
}

impl Progress {
    /// Where the output that is kept begins. A log can be a chunk ahead of `ends`.
    fn starts(&self) -> Offsets {
        let Some(logs) = &self.logs else { return self.ends };
        [0, 1].map(|stream| logs[stream].start().min(self.ends[stream]))
    }
}

pub struct Feed(watch::Sender<Progress>);

#[derive(Debug, PartialEq, Eq)]
pub enum FollowError {
    /// The output there is no longer kept.
    Gone,
    /// The command has not written that much.
    Ahead,
}

impl Feed {
    pub fn new(spill_directory: &Path) -> Self {
        let logs = Some([(); 2].map(|()| Log::on_host(spill_directory.into())));
        Self(watch::Sender::new(Progress { logs, ends: [0; 2], tap: None, outcome: None }))
    }

    /// Records `output` and returns its outcome. Once `ended` is cancelled, it waits for no reader.
    pub async fn record(&self, mut output: Output, ended: CancellationToken) -> Outcome {
        let logs = self.0.borrow().logs.clone().expect("logs are discarded only after the end");
        let mut throttle = logs[0].throttle();
        let outcome = loop {
            self.wait_for_reader(&ended).await;
            let (stream, bytes) = match output.next().await {
                Some(OutputEvent::Stdout(bytes)) => (0, bytes),
                Some(OutputEvent::Stderr(bytes)) => (1, bytes),
                Some(OutputEvent::Finished(outcome)) => break outcome,
                None => break Ending::Terminated.into(),
            };
            logs[stream].append(&bytes).await;
            self.0.send_modify(|progress| {
                progress.ends[stream] += bytes.len() as u64;
                progress.tap.take_if(|tap| tap.chunks.try_send((stream, bytes)).is_err());
            });
            if self.0.borrow().tap.is_none() {
                ended.run_until_cancelled(throttle.count_read()).await;
            }
        };
        for log in &logs {
            log.flush().await;
        }
        outcome
    }

    async fn wait_for_reader(&self, ended: &CancellationToken) {
        loop {
            let Some(tap) = self.0.borrow().tap.clone() else { return };
            tokio::select! {
                biased;
                () = tap.replaced.cancelled() => {}
                _ = tap.chunks.reserve_many(SPARE_SLOTS) => return,
                () = ended.cancelled() => return,
            }
        }
    }

    /// The first outcome stands.
    pub fn finish(&self, outcome: Outcome) {
        self.0.send_modify(|progress| {
            progress.tap = None;
            progress.logs.iter().flatten().for_each(Log::finish);
            progress.outcome.get_or_insert(outcome);
        });
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.0.borrow().outcome.clone()
    }

    pub async fn finished(&self) {
        drop(self.0.subscribe().wait_for(|progress| progress.outcome.is_some()).await);
    }

    pub fn stdout_log(&self) -> Option<Log> {
        self.0.borrow().logs.as_ref().map(|[stdout, _]| stdout.clone())
    }

    pub fn kept_bytes(&self) -> u64 {
        let progress = self.0.borrow();
        progress.ends.iter().zip(progress.starts()).map(|(end, start)| end - start).sum()
    }

    /// Readers that have begun can still finish.
    pub fn discard(&self) {
        self.0.send_modify(|progress| progress.logs = None);
    }

    /// A reader that starts at `cursor`, and sets the pace from now on.
    pub fn follow(&self, cursor: Offsets) -> Result<Follower, FollowError> {
        let mut follower = Err(FollowError::Gone);
        let watched = self.0.subscribe();
        self.0.send_modify(|progress| {
            let ends = progress.ends;
            let oldest = progress.starts();
            if (0..2).any(|stream| cursor[stream] > ends[stream]) {
                follower = Err(FollowError::Ahead);
            } else if (0..2).all(|stream| cursor[stream] >= oldest[stream]) {
                let (chunks, live) = mpsc::channel(TAP_SLOTS);
                let tap =
                    progress.outcome.is_none().then(|| Tap { chunks, replaced: CancellationToken::new() });
                if let Some(old) = std::mem::replace(&mut progress.tap, tap) {
                    old.replaced.cancel();
                }
                let (logs, live) = (progress.logs.clone(), Some(live));
                follower = Ok(Follower { progress: watched, logs, cursor, logged_until: ends, live });
            }
        });
        follower
    }
}

pub struct Follower {
    progress: watch::Receiver<Progress>,
    logs: Option<[Log; 2]>,
    cursor: Offsets,
    /// What comes before this is read from the logs.
    logged_until: Offsets,
    live: Option<mpsc::Receiver<(usize, Bytes)>>,
}

impl Follower {
    /// Returns `None` if the output at its cursor is no longer kept. This is cancel safe.
    pub async fn next(&mut self) -> Option<OutputEvent> {
        let (stream, bytes) = loop {
            if let Some(stream) = (0..2).find(|stream| self.cursor[*stream] < self.logged_until[*stream]) {
                break (stream, self.replay(stream).await?);
            }
            if let Some(live) = &mut self.live
                && let Some(chunk) = live.recv().await
            {
                break chunk;
            }
            self.live = None;
            let cursor = self.cursor;
            let has_news = |progress: &Progress| progress.ends != cursor || progress.outcome.is_some();
            let progress = self.progress.wait_for(has_news).await.ok()?;
            if progress.ends == cursor {
                return progress.outcome.clone().map(OutputEvent::Finished);
            }
            self.logged_until = progress.ends;
        };
        self.cursor[stream] += bytes.len() as u64;
        Some(if stream == 0 { OutputEvent::Stdout(bytes) } else { OutputEvent::Stderr(bytes) })
    }

    async fn replay(&self, stream: usize) -> Option<Bytes> {
        let start = self.cursor[stream];
        let end = self.logged_until[stream].min(start + CHUNK_BYTES);
        let mut reader = self.logs.as_ref()?[stream].read(start..end);
        if reader.unread().start != start {
            return None;
        }
        reader.next().await.ok()?
    }
}
