//! One client's connection to a terminal: its role, and the events that it gets.

use std::sync::Arc;

use bytes::Bytes;
use execd_budget::Reservation;
use execd_shell::log::{Cursor, CursorEvent, StdStream};
use tokio_util::sync::CancellationToken;

use super::shell_process::ShellProcess;
use super::streams::Mode;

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
    /// For the holder. All that a pseudo-terminal shows is `Stdout`.
    Output(StdStream, Bytes),
    /// From the log, which does not know the stream.
    Recorded {
        offset: u64,
        bytes: Bytes,
    },
    InputFailed(String),
    /// Always last. It is -1 after a signal.
    Exit(i32),
}

pub struct Attachment {
    pub replay: Option<Event>,
    pub shell: Arc<ShellProcess>,
    /// Dropping this lets another holder or viewer attach.
    pub events: EventReader,
    /// Cancelled when another holder takes over.
    pub evicted: CancellationToken,
}

/// What happens after the replay. The shell waits for the holder, which so misses nothing. A viewer
/// reads the log at its own pace, and skips what has been overwritten.
pub struct EventReader {
    pub(super) cursor: Cursor<1, i32>,
    /// Counts a viewer against the limit on viewers.
    pub(super) _viewer: Option<Reservation>,
}

impl EventReader {
    /// `None` for an evicted holder. This is cancel safe.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            return Some(match self.cursor.next().await? {
                _ if self.cursor.replaced().is_cancelled() => return None,
                CursorEvent::Live(stream, bytes) => Event::Output(stream, bytes),
                CursorEvent::Notice(message) => Event::InputFailed(message),
                CursorEvent::Logged { offset, bytes, .. } => Event::Recorded { offset, bytes },
                CursorEvent::Gap => continue,
                CursorEvent::Finished(code) => Event::Exit(code),
            });
        }
    }
}
