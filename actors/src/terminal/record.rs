//! A terminal's recent output, and who is there to receive more.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use execd_shell::log::Log;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::sync::CancellationToken;

use super::attachment::Event;
use super::shell_process::ShellProcess;
use super::streams::Channel;

const REPLAY_BYTES: u64 = 1 << 20;

/// An event, and the room that it takes up until the holder has read it.
pub type Delivery = (Event, Option<OwnedSemaphorePermit>);

pub struct Record {
    kept: Log,
    end: u64,
    holder: Option<(mpsc::UnboundedSender<Delivery>, CancellationToken)>,
    /// The shell that is starting or running.
    pub life: Option<Arc<ShellProcess>>,
    pub exited_at: Option<Instant>,
}

impl Default for Record {
    fn default() -> Self {
        Self { kept: Log::in_memory(REPLAY_BYTES), end: 0, holder: None, life: None, exited_at: None }
    }
}

impl Record {
    /// The offset of the oldest byte that is kept.
    pub fn start(&self) -> u64 {
        self.kept.start()
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Keeps `bytes`, which are at most a chunk, and passes them on to the holder.
    pub fn append(&mut self, channel: Channel, bytes: Vec<u8>, room: Option<OwnedSemaphorePermit>) {
        self.kept.append_in_memory(&bytes);
        self.end += bytes.len() as u64;
        self.tell_holder((Event::Output(channel, bytes), room));
    }

    /// As much of `range` as is kept, unless that is nothing.
    pub fn read(&self, range: Range<u64>) -> Option<Event> {
        let (offset, bytes) = self.kept.read(range).read_from_memory();
        (!bytes.is_empty()).then_some(Event::Recorded { offset, bytes })
    }

    pub fn is_held(&self) -> bool {
        self.holder.as_ref().is_some_and(|(events, _)| !events.is_closed())
    }

    /// Evicts the holder, if there is one. Returns the new one's events and its sign of eviction.
    pub fn seat_holder(&mut self) -> (mpsc::UnboundedReceiver<Delivery>, CancellationToken) {
        let ((events, feed), evicted) = (mpsc::unbounded_channel(), CancellationToken::new());
        if let Some((_, previous)) = &self.holder {
            previous.cancel();
        }
        self.holder = Some((events, evicted.clone()));
        (feed, evicted)
    }

    pub fn tell_holder(&self, delivery: Delivery) {
        if let Some((events, _)) = &self.holder {
            drop(events.send(delivery));
        }
    }

    /// The holder's place is free from now, though it may have yet to read its last events.
    pub fn note_exit(&mut self, code: i32) {
        self.tell_holder((Event::Exit(code), None));
        self.kept.finish();
        (self.holder, self.life, self.exited_at) = (None, None, Some(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_as_it_would_from_the_whole_output() {
        let mut random = fastrand::Rng::with_seed(4);
        let (mut record, mut whole) = (Record::default(), Vec::new());
        for _ in 0..200 {
            let mut bytes = vec![0; random.usize(1..=32 << 10)];
            random.fill(&mut bytes);
            whole.extend_from_slice(&bytes);
            record.append(Channel::Stdout, bytes, None);

            let asked = random.usize(..whole.len() + 9);
            let asked = asked..asked + random.usize(..100_000);
            let kept = asked.start.max(whole.len().saturating_sub(1 << 20))..asked.end.min(whole.len());
            let expected = (!kept.is_empty())
                .then(|| Event::Recorded { offset: kept.start as u64, bytes: whole[kept].to_vec() });
            assert_eq!(record.read(asked.start as u64..asked.end as u64), expected);
        }
        assert_eq!(record.end() - record.start(), REPLAY_BYTES);
    }
}
