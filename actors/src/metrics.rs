//! What the actors count and time. Labels are `&'static str`, so no user's text can become one.

use std::sync::LazyLock;
use std::time::Instant;

use execd_shell::{Ending, Outcome, StopReason};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramTimer, HistogramVec, IntCounterVec, Opts};

use crate::error::Error;

/// In seconds: from a warm create to a long build.
const BUCKETS: [f64; 16] =
    [0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0];

pub const OPERATION_DURATION: &str = "execd_operation_duration_seconds";
pub const EXECUTION_DURATION: &str = "execd_execution_duration_seconds";

static OPERATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(OPERATION_DURATION, "Time that work on isolated sessions takes.", &["operation", "result"])
});
static EXECUTIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(EXECUTION_DURATION, "Time that code on the host runs for.", &["operation", "result"])
});
static IMAGE_TRANSFERS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "Time that pulls, pushes, loads and saves take.";
    histogram("execd_image_transfer_duration_seconds", help, &["operation", "result"])
});
static MAILBOX_WAIT: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram("execd_mailbox_wait_seconds", "Time that work waits for its turn in a session.", &["work"])
});
static SESSION_KILLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let reasons = ["deleted", "idle", "quota", "crashed", "exited"];
    counter("execd_session_kills_total", "Live isolated sessions that ended.", "reason", &reasons)
});
static RUN_KILLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let reasons = ["timeout", "interrupted", "quota", "memory"];
    counter("execd_run_kills_total", "Isolated runs that were cut short.", "reason", &reasons)
});
static POOL_CLAIMS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter("execd_pool_claims_total", "Sandboxes asked of the warm pool.", "result", &["hit", "miss"])
});

pub fn histogram(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    HistogramVec::new(HistogramOpts::new(name, help).buckets(BUCKETS.into()), labels)
        .expect("the names are valid")
}

/// The `known` values start at zero, so that a rate over their first increase is right.
pub fn counter(name: &str, help: &str, label: &str, known: &[&str]) -> IntCounterVec {
    let counter = IntCounterVec::new(Opts::new(name, help), &[label]).expect("the names are valid");
    for value in known {
        let _ = counter.with_label_values(&[value]);
    }
    counter
}

pub fn collect() -> Vec<MetricFamily> {
    let all: [&dyn Collector; 7] = [
        &*OPERATIONS,
        &*EXECUTIONS,
        &*IMAGE_TRANSFERS,
        &*MAILBOX_WAIT,
        &*SESSION_KILLS,
        &*RUN_KILLS,
        &*POOL_CLAIMS,
    ];
    all.into_iter().flat_map(Collector::collect).collect()
}

/// Times a piece of work. Dropped without `finish`, it records an error.
pub struct Timer {
    histogram: &'static HistogramVec,
    operation: &'static str,
    began: Instant,
    succeeded: bool,
}

impl Timer {
    /// For work on an isolated session, such as `"diff"`.
    pub fn start(operation: &'static str) -> Self {
        Self { histogram: &OPERATIONS, operation, began: Instant::now(), succeeded: false }
    }

    /// For code that runs on the host, such as `"run_command"`.
    pub fn start_on_host(operation: &'static str) -> Self {
        Self { histogram: &EXECUTIONS, operation, began: Instant::now(), succeeded: false }
    }

    /// For a pull, a push, a load or a save.
    pub(crate) fn start_transfer(operation: &'static str) -> Self {
        Self { histogram: &IMAGE_TRANSFERS, operation, began: Instant::now(), succeeded: false }
    }

    pub fn finish(mut self, succeeded: bool) {
        self.succeeded = succeeded;
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let labels = [self.operation, if self.succeeded { "success" } else { "error" }];
        self.histogram.with_label_values(&labels).observe(self.began.elapsed().as_secs_f64());
    }
}

/// Times `work` on an isolated session. It runs in a task, so that a client who leaves cannot stop it half way.
pub(crate) async fn spawn_timed<T: Send + 'static>(
    operation: &'static str,
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let timer = Timer::start(operation);
    let timed = async move {
        let result = work.await;
        timer.finish(result.is_ok());
        result
    };
    tokio::spawn(timed).await?
}

/// The wait ends when the result is dropped.
pub(crate) fn mailbox_wait(work: &'static str) -> HistogramTimer {
    MAILBOX_WAIT.with_label_values(&[work]).start_timer()
}

pub(crate) fn count_session_kill(reason: &'static str) {
    SESSION_KILLS.with_label_values(&[reason]).inc();
}

/// Records the end of an isolated run. Only exit code 0 is a success.
pub(crate) fn finish_run(timer: Timer, outcome: &Outcome) {
    timer.finish(outcome.ending == Ending::Exit(0));
    let reason = match outcome.ending {
        Ending::Stopped(StopReason::Timeout) => "timeout",
        Ending::Stopped(StopReason::Interrupted) => "interrupted",
        Ending::Stopped(StopReason::Quota) => "quota",
        _ if outcome.out_of_memory => "memory",
        _ => return,
    };
    RUN_KILLS.with_label_values(&[reason]).inc();
}

pub(crate) fn count_pool_claim(hit: bool) {
    POOL_CLAIMS.with_label_values(&[if hit { "hit" } else { "miss" }]).inc();
}
