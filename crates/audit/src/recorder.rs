//! The thread that moves events from the probe to the log, and accounts for those that are lost.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use execd_sys::{IoContext, environment};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use crate::Config;
use crate::log::AuditLog;
use crate::probe::{Probe, start_labelling};
use crate::record::Line;

const BATCH_BYTES: usize = 64 << 10;
/// A flood of events must not become a flood of warnings.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
/// A stuck disk or an endless flood must not hold up the daemon's exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The running audit. Dropping it writes the events that are left, and detaches the probe.
pub struct Recorder {
    stop: PipeWriter,
    finished: mpsc::Receiver<()>,
}

impl Recorder {
    /// Also returns a message for each way in which the audit is degraded.
    pub(super) fn start(config: &Config) -> io::Result<(Self, Vec<String>)> {
        let mut gaps = Vec::new();
        let (probe, labels) = Probe::attach(config, &mut gaps)?;
        let log = AuditLog::create(config.file)?;
        if environment::sandbox_id().is_none() {
            gaps.push("OPENSANDBOX_ID is not set, so events have an empty sandbox_id".into());
        }
        let (stopped, stop) = io::pipe()?;
        let (finish, finished) = mpsc::channel();
        let mut worker = Worker { probe, log, reported: [0; 2], unwritten: None };
        let work = move || {
            worker.run(&stopped);
            let _ = finish.send(());
        };
        std::thread::Builder::new().name("audit".into()).spawn(work).context("start the audit's thread")?;
        start_labelling(labels);
        Ok((Self { stop, finished }, gaps))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.stop.write(&[0]);
        if self.finished.recv_timeout(FLUSH_TIMEOUT).is_err() {
            tracing::warn!("the last audit events may not have been written");
        }
    }
}

struct Worker {
    probe: Probe,
    log: AuditLog,
    /// The probe's losses as of the last report.
    reported: [u64; 2],
    /// How many events the log has refused since then, and why.
    unwritten: Option<(u64, io::Error)>,
}

impl Worker {
    fn run(&mut self, stopped: &PipeReader) {
        let mut reported_at = Instant::now();
        let mut expired_at = Instant::now();
        let mut batch = Vec::new();
        loop {
            let stopping = self.wait(stopped);
            let more = self.write_batch(&mut batch);
            if stopping && !more {
                return self.report_losses();
            }
            if reported_at.elapsed() >= REPORT_INTERVAL {
                reported_at = Instant::now();
                self.report_losses();
            }
            if expired_at.elapsed() >= EXPIRY_INTERVAL {
                expired_at = Instant::now();
                if let Err(error) = self.log.expire() {
                    tracing::warn!(%error, "old audit events may remain");
                }
            }
        }
    }

    /// Waits until there are records or a report is due. Returns whether to stop.
    fn wait(&self, stopped: &PipeReader) -> bool {
        let mut sources =
            [PollFd::new(stopped, PollFlags::IN), PollFd::new(&self.probe.records, PollFlags::IN)];
        let _ = poll(&mut sources, Timespec::try_from(REPORT_INTERVAL).ok().as_ref());
        !sources[0].revents().is_empty()
    }

    /// Returns whether more records may be waiting.
    fn write_batch(&mut self, batch: &mut Vec<u8>) -> bool {
        let booted = boot_time();
        let sandbox_id = environment::sandbox_id().unwrap_or_default();
        let mut events = 0;
        batch.clear();
        while batch.len() < BATCH_BYTES
            && let Some(record) = self.probe.records.next()
        {
            let line = Line::decode(&record, &sandbox_id, booted).expect("probe.c writes whole records");
            serde_json::to_writer(&mut *batch, &line).expect("a line is plain data");
            batch.push(b'\n');
            events += 1;
        }
        if events > 0
            && let Err(error) = self.log.append(batch)
        {
            let earlier = self.unwritten.take().map_or(0, |(count, _)| count);
            self.unwritten = Some((earlier + events, error));
        }
        batch.len() >= BATCH_BYTES
    }

    fn report_losses(&mut self) {
        let losses = self.probe.losses();
        let [lost, threads] = [0, 1].map(|index| losses[index].saturating_sub(self.reported[index]));
        self.reported = losses;
        if lost > 0 {
            tracing::warn!(lost, "audit events came faster than they could be written");
        }
        if let Some((lost, error)) = self.unwritten.take() {
            tracing::warn!(lost, %error, "audit events could not be written");
        }
        if threads > 0 {
            tracing::warn!(threads, "the audit has no room to watch the privileges of more threads");
        }
    }
}

/// Not a constant: it moves whenever the clock is set.
fn boot_time() -> SystemTime {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    (SystemTime::now() - uptime).max(UNIX_EPOCH)
}
