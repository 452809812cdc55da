//! Says how a command failed, for one whose output no client reads: a hook or an entrypoint.

use execd_shell::{Ending, OutputEvent, StopReason};

use super::actor::Command;

/// How much of the end of each stream is quoted.
const TAIL_BYTES: u64 = 1 << 10;

impl Command {
    /// Waits for the end. The text follows the command's name in a sentence, and `None` is success.
    pub(crate) async fn failure(&self) -> Option<String> {
        if let Some(cause) = &self.start_failure {
            return Some(format!("did not start: {cause}"));
        }
        self.recording.finished().await;
        let how = match self.outcome()?.ending {
            Ending::Exit(0) => return None,
            Ending::Exit(code) => format!("exited with status {code}"),
            Ending::Signal(signal) => format!("was killed by signal {signal}"),
            Ending::Stopped(StopReason::Timeout) => "timed out".into(),
            Ending::Stopped(_) | Ending::Terminated => "was stopped".into(),
        };
        Some(match String::from_utf8_lossy(&self.last_output().await.unwrap_or_default()).trim() {
            "" => how,
            output => format!("{how}: {output}"),
        })
    }

    async fn last_output(&self) -> Option<Vec<u8>> {
        let offsets = self.recording.logs()?.map(|log| log.end().saturating_sub(TAIL_BYTES).max(log.start()));
        let mut reader = self.follow(offsets).ok()?;
        let mut output = Vec::new();
        while let Some(OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes)) = reader.next().await {
            output.extend(bytes);
        }
        Some(output)
    }
}
