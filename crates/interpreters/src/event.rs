//! What a cell or a statement tells its client, and the bounded channel that carries it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use execd_budget::{Reservation, STREAMS};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::timeout;

/// Events on their way to the client. Beyond these, a slow reader slows the source.
const MAX_QUEUED_EVENTS: usize = 4;

/// One value in each of its forms, by MIME type.
pub type Bundle = BTreeMap<String, Box<RawValue>>;

#[derive(Debug)]
pub enum CodeEvent {
    Stdout(String),
    Stderr(String),
    Count(u64),
    Result(Bundle),
    /// The code raised this. More may follow.
    Raised(Exception),
    /// The last event of code that ran to its end, with or without raising.
    Complete(Duration),
    /// The last event of code that did not.
    Failed(Exception),
}

impl CodeEvent {
    /// About how much memory it holds.
    fn size(&self) -> u64 {
        let bytes = match self {
            Self::Stdout(text) | Self::Stderr(text) => text.len(),
            Self::Result(bundle) => bundle.iter().map(|(kind, data)| kind.len() + data.get().len()).sum(),
            Self::Raised(exception) | Self::Failed(exception) => {
                exception.evalue.len() + exception.traceback.iter().map(String::len).sum::<usize>()
            }
            Self::Count(_) | Self::Complete(_) => 0,
        };
        bytes as u64
    }
}

/// An event counts against the total on streams while it waits for its client.
type Queued = (CodeEvent, Reservation);

fn queued(event: CodeEvent) -> Queued {
    let reservation = STREAMS.charge(event.size());
    (event, reservation)
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Exception {
    pub ename: String,
    pub evalue: String,
    pub traceback: Vec<String>,
}

impl Exception {
    pub(super) fn new(name: &str, value: impl ToString) -> Self {
        Self { ename: name.into(), evalue: value.to_string(), traceback: Vec::new() }
    }
}

/// A failure of the server, the kernel or a limit, as opposed to one of the code.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Jupyter(String),
    // Clients retry on the first three words.
    #[error("session is busy: {0}")]
    Busy(&'static str),
    #[error("the kernel died, and its state is lost")]
    KernelDied,
    #[error("the connection to the kernel was lost: {0}")]
    ConnectionLost(String),
    #[error("a result exceeds max_result_bytes ({0})")]
    TooLarge(u64),
    #[error("a message from the kernel cannot be read: {0}")]
    Unreadable(String),
    #[error("the context was deleted")]
    Deleted,
    /// A budget's refusal.
    #[error("{0}")]
    TooMany(String),
}

impl From<Fault> for Exception {
    fn from(fault: Fault) -> Self {
        let name = match fault {
            Fault::Jupyter(_) | Fault::Unreadable(_) => "JupyterError",
            Fault::TooMany(_) => "LimitExceeded",
            Fault::Busy(_) => "ContextBusy",
            Fault::KernelDied => "KernelDied",
            Fault::ConnectionLost(_) => "ConnectionLost",
            Fault::TooLarge(_) => "ResultTooLarge",
            Fault::Deleted => "ContextDeleted",
        };
        Self::new(name, fault)
    }
}

/// Called before the client hears of the end, with whether the code completed without raising.
pub type OnFinish = Box<dyn FnOnce(bool) + Send + Sync>;

/// Code in progress. Dropping this discards its output, and does not stop it.
pub struct Execution {
    /// The id that an interrupt request names.
    pub id: String,
    events: Option<mpsc::Receiver<Queued>>,
}

impl Execution {
    /// A reader that takes nothing for `stall_timeout` is cut off.
    pub fn new(id: String, stall_timeout: Duration, on_finish: OnFinish) -> (Self, Reporter) {
        let (sender, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        // Reserved now, so that the last event never waits for the reader.
        let last = sender.clone().try_reserve_owned().expect("the channel is empty");
        let reporter = Reporter {
            sender,
            last,
            stall_timeout,
            stalled: false,
            raised: false,
            began: Instant::now(),
            on_finish,
        };
        (Self { id, events: Some(events) }, reporter)
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<CodeEvent> {
        let received = self.events.as_mut()?.recv().await;
        let event = received.map_or_else(|| CodeEvent::Failed(Fault::Deleted.into()), |(event, _)| event);
        if matches!(event, CodeEvent::Complete(_) | CodeEvent::Failed(_)) {
            self.events = None;
        }
        Some(event)
    }
}

pub struct Reporter {
    sender: mpsc::Sender<Queued>,
    last: mpsc::OwnedPermit<Queued>,
    stall_timeout: Duration,
    stalled: bool,
    raised: bool,
    began: Instant,
    on_finish: OnFinish,
}

impl Reporter {
    pub async fn send(&mut self, event: CodeEvent) {
        self.raised |= matches!(event, CodeEvent::Raised(_));
        if !self.stalled {
            let sent = self.sender.send_timeout(queued(event), self.stall_timeout).await;
            self.stalled = matches!(sent, Err(mpsc::error::SendTimeoutError::Timeout(_)));
        }
        if !self.stalled && STREAMS.used() > STREAMS.limit() {
            // Past the total, the source waits until the client has taken all that is queued.
            self.stalled =
                timeout(self.stall_timeout, self.sender.reserve_many(MAX_QUEUED_EVENTS - 1)).await.is_err();
        }
    }

    pub fn finish(self, outcome: Result<(), impl Into<Exception>>) {
        (self.on_finish)(outcome.is_ok() && !self.raised);
        self.last.send(queued(match outcome {
            Err(exception) => CodeEvent::Failed(exception.into()),
            Ok(()) if self.stalled => CodeEvent::Failed(Exception::new(
                "OutputDiscarded",
                "the client read nothing for stall_timeout, so the rest of the output was discarded",
            )),
            Ok(()) => CodeEvent::Complete(self.began.elapsed()),
        }));
    }
}
