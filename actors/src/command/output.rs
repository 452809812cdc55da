//! A command's output: one log for each stream, which a client can leave and come back to.

use std::path::Path;

use execd_shell::log::{Cursor, CursorEvent, Log, Pacing, Recording, StdStream};
use execd_shell::{Ending, Outcome, Output, OutputEvent};
use tokio_util::sync::CancellationToken;

/// The two further chunks are for what each pipe holds when the process ends.
static PACING: Pacing = Pacing { wait_at_chunks: 3, max_queued_chunks: 3 + 2, max_logged_bytes: 64 << 10 };

/// How many bytes of standard output and of standard error come before a point.
pub type Offsets = [u64; 2];

pub type CommandRecording = Recording<2, Outcome>;

pub fn new_recording(spill_directory: &Path) -> CommandRecording {
    Recording::new([(); 2].map(|()| Log::on_host(spill_directory.into())), &PACING)
}

/// Records `output` and returns its outcome. Once `ended` is cancelled, it waits for no reader.
pub async fn record(recording: CommandRecording, mut output: Output, ended: CancellationToken) -> Outcome {
    let logs = recording.logs().expect("logs are discarded only after the end");
    let mut throttle = logs[0].throttle();
    let outcome = loop {
        ended.run_until_cancelled(recording.wait_for_live_cursor()).await;
        match output.next().await {
            Some(OutputEvent::Stdout(bytes)) => recording.append(StdStream::Stdout, bytes).await,
            Some(OutputEvent::Stderr(bytes)) => recording.append(StdStream::Stderr, bytes).await,
            Some(OutputEvent::Finished(outcome)) => break outcome,
            None => break Ending::Terminated.into(),
        }
        if !recording.has_live_cursor() {
            ended.run_until_cancelled(throttle.count_read()).await;
        }
    };
    for log in &logs {
        log.flush().await;
    }
    outcome
}

/// One client's view of a command's output. Unlike a terminal's viewer, it never skips any.
pub struct OutputReader(pub(super) Cursor<2, Outcome>);

impl OutputReader {
    /// Returns `None` if the output at its cursor is no longer kept. This is cancel safe.
    pub async fn next(&mut self) -> Option<OutputEvent> {
        loop {
            return match self.0.next().await? {
                CursorEvent::Live(StdStream::Stdout, bytes) | CursorEvent::Logged { log: 0, bytes, .. } => {
                    Some(OutputEvent::Stdout(bytes))
                }
                CursorEvent::Live(StdStream::Stderr, bytes) | CursorEvent::Logged { bytes, .. } => {
                    Some(OutputEvent::Stderr(bytes))
                }
                CursorEvent::Finished(outcome) => Some(OutputEvent::Finished(outcome)),
                CursorEvent::Gap => None,
                CursorEvent::Notice(_) => continue,
            };
        }
    }
}
