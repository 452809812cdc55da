//! One client's place at a terminal.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::record::{Delivery, Record};
use super::shell_process::ShellProcess;
use super::streams::{CHUNK_BYTES, Channel, Mode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// `mode` counts only if this holder starts the shell.
    Holder {
        takeover: bool,
        mode: Mode,
    },
    Viewer,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the terminal was deleted")]
    Deleted,
    #[error("the terminal has a holder; take it over, or attach as a viewer")]
    Held,
    #[error("no shell is running; a holder must connect first")]
    NotRunning,
    #[error("a terminal takes at most {0} viewers")]
    Crowded(usize),
    #[error("{0}")]
    StartFailed(String),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// For the holder.
    Output(Channel, Vec<u8>),
    /// From the record, which does not know the channel.
    Recorded {
        offset: u64,
        bytes: Vec<u8>,
    },
    InputFailed(String),
    /// Always last. It is -1 after a signal.
    Exit(i32),
}

pub struct Attachment {
    pub replay: Option<Event>,
    pub life: Arc<ShellProcess>,
    /// Dropping a holder's feed frees its place.
    pub feed: Feed,
    /// Cancelled when another holder takes over.
    pub evicted: CancellationToken,
}

/// What happens after the replay.
pub struct Feed(Source);

enum Source {
    /// The shell waits for the holder, so the holder misses nothing.
    Queue(mpsc::UnboundedReceiver<Delivery>),
    /// A viewer reads the record at its own pace, and skips what has been overwritten.
    Record { record: watch::Receiver<Record>, life: Arc<ShellProcess>, cursor: u64 },
}

impl Feed {
    pub(super) fn holder(events: mpsc::UnboundedReceiver<Delivery>) -> Self {
        Self(Source::Queue(events))
    }

    pub(super) fn viewer(record: watch::Receiver<Record>, life: Arc<ShellProcess>, cursor: u64) -> Self {
        Self(Source::Record { record, life, cursor })
    }

    /// `None` for an evicted holder. This is cancel safe.
    pub async fn next(&mut self) -> Option<Event> {
        let (record, life, cursor) = match &mut self.0 {
            Source::Queue(events) => return events.recv().await.map(|(event, _room)| event),
            Source::Record { record, life, cursor } => (record, life, cursor),
        };
        loop {
            let has_news = |record: &Record| record.end() > *cursor || life.exit().is_some();
            let record = record.wait_for(has_news).await.ok()?;
            // What follows this shell's exit is the next shell's.
            let exit = life.exit();
            let from = record.start().max(*cursor);
            let to = exit.map_or(record.end(), |exit| exit.offset).min(from + CHUNK_BYTES as u64);
            *cursor = to;
            // The total on logs may have trimmed that range meanwhile.
            let exit = exit.filter(|exit| exit.offset == to);
            if let Some(event) = record.read(from..to).or(exit.map(|exit| Event::Exit(exit.code))) {
                return Some(event);
            }
        }
    }
}
