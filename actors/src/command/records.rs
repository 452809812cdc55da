//! Finds commands by id, and bounds what finished ones leave behind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use execd_shell::Outcome;
use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use uuid::Uuid;

use super::actor::Command;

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

/// They are separate so that many quick commands cannot push out a background command's log.
struct Shelves {
    foreground: RetentionQueue,
    foreground_output: RetentionQueue,
    background: RetentionQueue,
}

pub struct Records {
    pub by_id: DashMap<Uuid, Arc<Command>>,
    shelves: Mutex<Shelves>,
    retention: Duration,
}

impl Records {
    pub fn new(retention: Duration) -> Self {
        let shelves = Shelves {
            foreground: RetentionQueue::new(10_000, TEXT_BYTES, retention),
            foreground_output: RetentionQueue::new(
                1024,
                RESUMABLE_OUTPUT_BYTES,
                retention.min(RESUME_WINDOW),
            ),
            background: RetentionQueue::new(4096, TEXT_BYTES, retention),
        };
        Self { by_id: DashMap::new(), shelves: Mutex::new(shelves), retention }
    }

    pub fn add(&self, command: &Arc<Command>) {
        self.by_id.insert(command.id, command.clone());
    }

    /// Publishes the outcome, and starts the clock on the record.
    pub fn finish(&self, command: &Arc<Command>, outcome: Outcome) {
        command.feed.finish(outcome);
        let (text, output) = (command.content.len() as u64, command.feed.kept_bytes());
        self.trim(|shelves| {
            if command.background {
                return shelves.background.push(command, text);
            }
            shelves.foreground.push(command, text);
            match output {
                0 => command.feed.discard(),
                _ => shelves.foreground_output.push(command, output),
            }
        });
    }

    fn trim(&self, add: impl FnOnce(&mut Shelves)) {
        let mut shelves = self.shelves.lock();
        add(&mut shelves);
        // The other half is left to background logs, whose clients have not had the output yet.
        shelves.foreground_output.max_bytes = RESUMABLE_OUTPUT_BYTES.min(execd_budget::LOGS.limit() / 2);
        while let Some(command) = shelves.foreground_output.evict() {
            command.feed.discard();
        }
        while let Some(command) = shelves.foreground.evict().or_else(|| shelves.background.evict()) {
            self.by_id.remove(&command.id);
            command.feed.discard();
        }
    }
}

/// Expires records while no command finishes.
pub struct Expiry(pub Arc<Records>);

impl Actor for Expiry {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        let tick = (self.0.retention / 4).clamp(Duration::from_millis(250), Duration::from_secs(60));
        myself.send_interval(tick, || ());
        Ok(())
    }

    async fn handle(&self, _: ActorRef<()>, (): (), (): &mut ()) -> Result<(), ActorProcessingErr> {
        self.0.trim(|_| {});
        Ok(())
    }
}
