//! One process's output on its way into logs, and the cursors through which clients follow it.
//!
//! At most one cursor is *live*: it gets each chunk directly, and the writer waits for it, so it
//! misses nothing. Any other reads the logs at its own pace. A new live cursor replaces the old one,
//! so a dead connection cannot stall the one that takes over.

use bytes::Bytes;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Log;
use super::reader::LogReader;
use super::tap::{self, Tap, TapReader};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StdStream {
    Stdout,
    Stderr,
}

impl StdStream {
    /// Which of `N` logs it goes to. A single log gets both streams.
    fn log_index<const N: usize>(self) -> usize {
        (self as usize).min(N - 1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CursorEvent<End> {
    /// A chunk as it was read. Only the live cursor gets these.
    Live(StdStream, Bytes),
    /// A message from the writer to the live cursor. It is in no log.
    Notice(String),
    /// Output from the log with the index `log`.
    Logged { log: usize, offset: u64, bytes: Bytes },
    /// The output at the cursor is no longer kept. The next event goes on from what is.
    Gap,
    /// Always last.
    Finished(End),
}

#[derive(Debug, PartialEq, Eq)]
pub enum FollowError {
    /// The output there is no longer kept.
    Gone,
    /// The process has not written that much.
    Ahead,
}

/// Sizes in which a recording hands out its output.
pub struct Pacing {
    /// The writer waits while the live cursor has this many chunks to read.
    pub wait_at_chunks: usize,
    /// A writer that no longer waits queues at most this many. The cursor then goes on from the logs.
    pub max_queued_chunks: usize,
    /// The most that one `Logged` event holds.
    pub max_logged_bytes: u64,
}

struct Progress<const N: usize, End> {
    pacing: &'static Pacing,
    /// `None` once they are discarded.
    logs: Option<[Log; N]>,
    /// Where this process's output ends in each log.
    ends: [u64; N],
    tap: Option<Tap<CursorEvent<End>>>,
    end: Option<End>,
}

impl<const N: usize, End> Progress<N, End> {
    /// Where the output that is kept begins.
    fn starts(&self) -> [u64; N] {
        self.logs.as_ref().map_or(self.ends, |logs| logs.each_ref().map(Log::start))
    }

    fn send_live(&mut self, event: CursorEvent<End>) {
        self.tap.take_if(|tap| tap.unread() >= self.pacing.max_queued_chunks || !tap.send(event));
    }

    /// Replaces the live cursor's queue. After the end there is nothing to queue.
    fn replace_tap(&mut self) -> TapReader<CursorEvent<End>> {
        let (tap, reader) = tap::channel();
        if let Some(old) = std::mem::replace(&mut self.tap, self.end.is_none().then_some(tap)) {
            old.mark_replaced();
        }
        reader
    }
}

/// Writes to `N` logs: one for each stream, or one for both. `End` says how the process ended.
#[derive(Clone)]
pub struct Recording<const N: usize, End>(watch::Sender<Progress<N, End>>);

impl<const N: usize, End: Clone> Recording<N, End> {
    /// The logs may hold an earlier process's output, but nothing else may write to them until `finish`.
    pub fn new(logs: [Log; N], pacing: &'static Pacing) -> Self {
        let ends = logs.each_ref().map(Log::end);
        Self(watch::Sender::new(Progress { pacing, logs: Some(logs), ends, tap: None, end: None }))
    }

    /// `None` once they are discarded.
    pub fn logs(&self) -> Option<[Log; N]> {
        self.0.borrow().logs.clone()
    }

    pub fn has_live_cursor(&self) -> bool {
        self.0.borrow().tap.as_ref().is_some_and(Tap::is_open)
    }

    /// Waits while the live cursor is behind. The writer calls this before each read.
    pub async fn wait_for_live_cursor(&self) {
        // A flood that no one reads would otherwise never yield its thread.
        tokio::task::consume_budget().await;
        while let Some(tap) = self.full_tap() {
            tap.changed().await;
        }
    }

    fn full_tap(&self) -> Option<Tap<CursorEvent<End>>> {
        let progress = self.0.borrow();
        let is_full = |tap: &&Tap<_>| tap.unread() >= progress.pacing.wait_at_chunks && tap.is_open();
        progress.tap.as_ref().filter(is_full).cloned()
    }

    /// Waits only to move full blocks to disk, so never for a log that is kept in memory.
    pub async fn append(&self, stream: StdStream, bytes: Bytes) {
        let index = stream.log_index::<N>();
        let mut to_spill = None;
        // Under one lock, so that a new cursor gets each byte once: from the log or from its queue.
        self.0.send_modify(|progress| {
            let log = &progress.logs.as_ref().expect("logs are discarded only after the end")[index];
            let full = log.append_in_memory(&bytes);
            to_spill = (!full.is_empty()).then(|| (log.clone(), full));
            progress.ends[index] += bytes.len() as u64;
            progress.send_live(CursorEvent::Live(stream, bytes));
        });
        if let Some((log, blocks)) = to_spill {
            log.spill(blocks).await;
        }
    }

    /// Queues `message` for the live cursor, behind the output so far.
    pub fn send_notice(&self, message: String) {
        self.0.send_modify(|progress| progress.send_live(CursorEvent::Notice(message)));
    }

    /// Only the first call sets the end.
    pub fn finish(&self, end: End) {
        self.0.send_modify(|progress| {
            progress.tap = None;
            progress.logs.iter().flatten().for_each(Log::finish);
            progress.end.get_or_insert(end);
        });
    }

    /// `None` until `finish`.
    pub fn end(&self) -> Option<End> {
        self.0.borrow().end.clone()
    }

    pub async fn finished(&self) {
        let _ = self.0.subscribe().wait_for(|progress| progress.end.is_some()).await;
    }

    pub fn kept_bytes(&self) -> u64 {
        let progress = self.0.borrow();
        progress.ends.iter().zip(progress.starts()).map(|(end, start)| end.saturating_sub(start)).sum()
    }

    /// Lets go of the logs. Existing cursors can still read to the end.
    pub fn discard(&self) {
        self.0.send_modify(|progress| progress.logs = None);
    }

    /// A live cursor that first reads the logs from `offsets` on.
    pub fn follow(&self, offsets: [u64; N]) -> Result<Cursor<N, End>, FollowError> {
        self.with_progress(|progress| {
            if offsets.iter().zip(progress.ends).any(|(offset, end)| *offset > end) {
                return Err(FollowError::Ahead);
            }
            if offsets.iter().zip(progress.starts()).any(|(offset, start)| *offset < start) {
                return Err(FollowError::Gone);
            }
            Ok(self.cursor(progress, offsets, true))
        })
    }

    fn with_progress<T>(&self, change: impl FnOnce(&mut Progress<N, End>) -> T) -> T {
        let mut result = None;
        self.0.send_modify(|progress| result = Some(change(progress)));
        result.expect("send_modify calls its closure")
    }

    fn cursor(&self, progress: &mut Progress<N, End>, offsets: [u64; N], is_live: bool) -> Cursor<N, End> {
        let tap = is_live.then(|| progress.replace_tap());
        Cursor {
            progress: self.0.subscribe(),
            logs: progress.logs.clone(),
            max_logged_bytes: progress.pacing.max_logged_bytes,
            offsets,
            logged_until: progress.ends,
            replaced: tap.as_ref().map(TapReader::replaced).unwrap_or_default(),
            tap,
        }
    }
}

impl<End: Clone> Recording<1, End> {
    /// What the log keeps from the offset `since` until now, and a cursor that starts exactly there.
    pub fn replay_and_follow(&self, since: u64, is_live: bool) -> (Option<LogReader>, Cursor<1, End>) {
        self.with_progress(|progress| {
            let ends = progress.ends;
            let replay = progress.logs.as_ref().map(|[log]| log.read(since..ends[0]));
            (replay, self.cursor(progress, ends, is_live))
        })
    }
}

/// A reader's position in a recording.
pub struct Cursor<const N: usize, End> {
    progress: watch::Receiver<Progress<N, End>>,
    logs: Option<[Log; N]>,
    max_logged_bytes: u64,
    offsets: [u64; N],
    /// What comes before this is read from the logs.
    logged_until: [u64; N],
    tap: Option<TapReader<CursorEvent<End>>>,
    replaced: CancellationToken,
}

impl<const N: usize, End: Clone> Cursor<N, End> {
    /// Cancelled when another cursor becomes the live one in its place.
    pub fn replaced(&self) -> &CancellationToken {
        &self.replaced
    }

    /// `None` if the recording was dropped unfinished. This is cancel safe.
    pub async fn next(&mut self) -> Option<CursorEvent<End>> {
        loop {
            if let Some(log) = (0..N).find(|log| self.offsets[*log] < self.logged_until[*log]) {
                return self.read_log(log).await;
            }
            if let Some(tap) = &mut self.tap
                && let Some(event) = tap.next().await
            {
                if let CursorEvent::Live(stream, bytes) = &event {
                    self.offsets[stream.log_index::<N>()] += bytes.len() as u64;
                }
                return Some(event);
            }
            self.tap = None;
            let offsets = self.offsets;
            let has_more = |progress: &Progress<N, End>| progress.ends != offsets || progress.end.is_some();
            let progress = self.progress.wait_for(has_more).await.ok()?;
            if progress.ends == offsets {
                return progress.end.clone().map(CursorEvent::Finished);
            }
            self.logged_until = progress.ends;
        }
    }

    async fn read_log(&mut self, log: usize) -> Option<CursorEvent<End>> {
        let offset = self.offsets[log];
        let end = self.logged_until[log].min(offset + self.max_logged_bytes);
        let mut reader = self.logs.as_ref()?[log].read(offset..end);
        if reader.unread().start != offset {
            self.offsets[log] = reader.unread().start.min(self.logged_until[log]);
            return Some(CursorEvent::Gap);
        }
        let Ok(Some(bytes)) = reader.next().await else { return Some(CursorEvent::Gap) };
        self.offsets[log] += bytes.len() as u64;
        Some(CursorEvent::Logged { log, offset, bytes })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::CursorEvent::{Finished, Gap, Live, Logged, Notice};
    use super::StdStream::{Stderr, Stdout};
    use super::*;

    static PACING: Pacing = Pacing { wait_at_chunks: 2, max_queued_chunks: 3, max_logged_bytes: 4 };

    fn append<const N: usize>(recording: &Recording<N, i32>, stream: StdStream, text: &'static str) {
        recording.append(stream, text.into()).now_or_never().unwrap();
    }

    /// The events that are ready now.
    fn drain<const N: usize>(cursor: &mut Cursor<N, i32>) -> Vec<CursorEvent<i32>> {
        let mut events = Vec::new();
        while !matches!(events.last(), Some(Finished(_)))
            && let Some(event) = cursor.next().now_or_never()
        {
            events.push(event.unwrap());
        }
        events
    }

    fn logged(log: usize, offset: u64, text: &'static str) -> CursorEvent<i32> {
        Logged { log, offset, bytes: text.into() }
    }

    #[test]
    fn the_writer_waits_for_the_live_cursor_until_that_reads_goes_or_is_replaced() {
        let recording = Recording::new([Log::in_memory(64)], &PACING);
        let mut cursor = recording.follow([0]).unwrap();
        let blocked_writer = |chunks| {
            (0..chunks).for_each(|_| append(&recording, Stdout, "a"));
            let mut waiting = Box::pin(recording.wait_for_live_cursor());
            assert!((&mut waiting).now_or_never().is_none());
            waiting
        };
        let waiting = blocked_writer(2);
        cursor.next().now_or_never().unwrap();
        assert!(waiting.now_or_never().is_some());

        let waiting = blocked_writer(1);
        let newer = recording.follow([3]).unwrap();
        assert!(cursor.replaced().is_cancelled() && waiting.now_or_never().is_some());

        let waiting = blocked_writer(2);
        drop(newer);
        assert!(!recording.has_live_cursor() && waiting.now_or_never().is_some());
    }

    #[test]
    fn a_live_cursor_whose_queue_overflows_gets_the_rest_from_the_logs() {
        let recording = Recording::new([Log::in_memory(64), Log::in_memory(64)], &PACING);
        append(&recording, Stdout, "ab");
        assert_eq!(recording.follow([3, 0]).err(), Some(FollowError::Ahead));
        let mut cursor = recording.follow([1, 0]).unwrap();
        append(&recording, Stderr, "c");
        recording.send_notice("!".into());
        append(&recording, Stdout, "d");
        append(&recording, Stderr, "efghi");
        recording.finish(7);
        let live = [Live(Stderr, "c".into()), Notice("!".into()), Live(Stdout, "d".into())];
        let rest = [logged(1, 1, "efgh"), logged(1, 5, "i"), Finished(7)];
        assert_eq!(drain(&mut cursor), [&[logged(0, 1, "b")][..], &live, &rest].concat());
    }

    #[test]
    fn a_slow_cursor_skips_what_is_lost_and_stops_where_its_process_did() {
        let log = Log::in_memory(4);
        let first = Recording::new([log.clone()], &PACING);
        append(&first, Stdout, "ab");
        let (replay, mut cursor) = first.replay_and_follow(1, false);
        assert_eq!(replay.unwrap().read_from_memory(), (1, b"b".to_vec()));
        let (_, mut slower) = first.replay_and_follow(0, false);
        append(&first, Stderr, "cdefg");
        assert_eq!(first.follow([2]).err(), Some(FollowError::Gone));
        first.finish(0);

        let second = Recording::new([log], &PACING);
        append(&second, Stdout, "h");
        assert_eq!(drain(&mut cursor), [Gap, logged(0, 4, "efg"), Finished(0)]);
        append(&second, Stdout, "ijklm");
        assert_eq!(drain(&mut slower), [Gap, Finished(0)]);
    }
}
