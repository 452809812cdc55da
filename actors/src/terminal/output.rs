//! A terminal's output: one log in memory, to which each of its shells writes in turn.

use std::sync::Arc;
use std::time::Instant;

use execd_shell::log::{Log, Pacing, Recording};

use super::shell_process::ShellProcess;
use super::streams::CHUNK_BYTES;

const REPLAY_BYTES: u64 = 1 << 20;

/// The holder's queue is never cut short: only the shell's last output is added without waiting.
static PACING: Pacing =
    Pacing { wait_at_chunks: 8, max_queued_chunks: usize::MAX, max_logged_bytes: CHUNK_BYTES as u64 };

/// One shell's part of the log. It ends with the exit code, and its live cursor is the holder.
pub type ShellRecording = Recording<1, i32>;

/// The log, and the shell that writes to it.
pub struct TerminalOutput {
    pub log: Log,
    /// The shell that is starting or running.
    pub shell: Option<Arc<ShellProcess>>,
    /// When the last shell exited.
    pub exited_at: Option<Instant>,
}

impl Default for TerminalOutput {
    fn default() -> Self {
        Self { log: Log::in_memory(REPLAY_BYTES), shell: None, exited_at: None }
    }
}

impl TerminalOutput {
    /// The running shell's recording, or else a new one for the next shell.
    pub fn recording(&self) -> ShellRecording {
        match &self.shell {
            Some(shell) => shell.recording.clone(),
            None => Recording::new([self.log.clone()], &PACING),
        }
    }

    pub fn has_holder(&self) -> bool {
        self.shell.as_ref().is_some_and(|shell| shell.recording.has_live_cursor())
    }
}

#[cfg(test)]
mod tests {
    use execd_shell::log::StdStream;

    use super::*;

    #[tokio::test]
    async fn any_range_reads_as_it_would_from_the_whole_output() {
        let mut random = fastrand::Rng::with_seed(4);
        let output = TerminalOutput::default();
        let recording = output.recording();
        let mut whole = Vec::new();
        for _ in 0..200 {
            let mut bytes = vec![0; random.usize(1..=32 << 10)];
            random.fill(&mut bytes);
            whole.extend_from_slice(&bytes);
            recording.append(StdStream::Stdout, bytes.into()).await;

            let asked = random.usize(..whole.len() + 9);
            let asked = asked..asked + random.usize(..100_000);
            let kept = asked.start.max(whole.len().saturating_sub(1 << 20))..asked.end.min(whole.len());
            let expected = (!kept.is_empty()).then(|| (kept.start as u64, whole[kept].to_vec()));
            let read = output.log.read(asked.start as u64..asked.end as u64).read_from_memory();
            assert_eq!(Some(read).filter(|(_, bytes)| !bytes.is_empty()), expected);
        }
        assert_eq!(output.log.end() - output.log.start(), REPLAY_BYTES);
    }
}
