//! Finds commands by id, and bounds what finished ones leave behind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_shell::Outcome;
use parking_lot::Mutex;
use uuid::Uuid;

use super::actor::Command;
use crate::periodic::PeriodicJob;
use crate::registry::Registry;

/// How long the output of a finished foreground command waits for a client to come back.
const RESUME_WINDOW: Duration = Duration::from_secs(600);
/// The text of finished commands, for each of the two kinds. Their output counts against `execd_budget::LOGS`.
const TEXT_BYTES: u64 = 32 << 20;
const RESUMABLE_OUTPUT_BYTES: u64 = 256 << 20;

/// Finished commands, oldest first, within a count, a size and an age.
struct RetentionQueue {
    entries: VecDeque<(Arc<Command>, u64, Instant)>,
    bytes: u64,
    max_count: usize,
    max_bytes: u64,
    max_age: Duration,
}

impl RetentionQueue {
    fn new(max_count: usize, max_bytes: u64, max_age: Duration) -> Self {
        Self { entries: VecDeque::new(), bytes: 0, max_count, max_bytes, max_age }
    }

    fn push(&mut self, command: &Arc<Command>, bytes: u64) {
        self.bytes += bytes;
        self.entries.push_back((command.clone(), bytes, Instant::now()));
    }

    fn evict(&mut self) -> Option<Arc<Command>> {
        let is_full = self.entries.len() > self.max_count || self.bytes > self.max_bytes;
        let (command, bytes, _) =
            self.entries.pop_front_if(|(_, _, since)| is_full || since.elapsed() >= self.max_age)?;
        self.bytes -= bytes;
        Some(command)
    }
}

/// The queues are separate so that many quick commands cannot push out a background command's log.
struct Queues {
    foreground: RetentionQueue,
    foreground_output: RetentionQueue,
    background: RetentionQueue,
}

pub struct Records {
    pub by_id: Registry<Arc<Command>>,
    queues: Mutex<Queues>,
    retention: Duration,
}

impl Records {
    pub fn new(retention: Duration) -> Self {
        let queues = Queues {
            foreground: RetentionQueue::new(10_000, TEXT_BYTES, retention),
            foreground_output: RetentionQueue::new(
                1024,
                RESUMABLE_OUTPUT_BYTES,
                retention.min(RESUME_WINDOW),
            ),
            background: RetentionQueue::new(4096, TEXT_BYTES, retention),
        };
        Self { by_id: Registry::default(), queues: Mutex::new(queues), retention }
    }

    pub fn add(&self, command: &Arc<Command>) {
        self.by_id.insert(command.id, command.clone(), None);
    }

    /// Publishes the outcome, and starts the record's retention.
    pub fn finish(&self, command: &Arc<Command>, outcome: Outcome) {
        command.recording.finish(outcome);
        let text = command.content.len() as u64;
        let output = command.recording.kept_bytes();
        self.trim(|queues| {
            if command.background {
                return queues.background.push(command, text);
            }
            queues.foreground.push(command, text);
            match output {
                0 => command.recording.discard(),
                _ => queues.foreground_output.push(command, output),
            }
        });
    }

    /// Forgets the commands of a sandbox that is gone, or else the host's, and frees their output.
    pub fn forget(&self, owner: Option<Uuid>) {
        for command in self.by_id.list().iter().filter(|command| command.owner == owner) {
            self.by_id.remove(&command.id);
            if command.outcome().is_some() {
                command.recording.discard();
            }
        }
    }

    fn trim(&self, add: impl FnOnce(&mut Queues)) {
        let mut queues = self.queues.lock();
        add(&mut queues);
        // The other half is left to background logs, whose clients have not had the output yet.
        queues.foreground_output.max_bytes = RESUMABLE_OUTPUT_BYTES.min(execd_budget::LOGS.limit() / 2);
        while let Some(command) = queues.foreground_output.evict() {
            command.recording.discard();
        }
        while let Some(command) = queues.foreground.evict().or_else(|| queues.background.evict()) {
            self.by_id.remove(&command.id);
            command.recording.discard();
        }
    }
}

/// Expires records while no command finishes.
#[derive(Clone)]
pub struct Expiry(pub Arc<Records>);

impl PeriodicJob for Expiry {
    fn interval(&self) -> Duration {
        (self.0.retention / 4).clamp(Duration::from_millis(250), Duration::from_secs(60))
    }

    fn tick(&self) {
        self.0.trim(|_| {});
    }
}
