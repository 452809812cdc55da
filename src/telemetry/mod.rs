//! The daemon's own metrics. They are kept once, and read by a Prometheus scrape or an OTLP export.

mod host_metrics;
mod http;
mod otlp;

use std::sync::LazyLock;

use execd_actors::{Sessions, Status, metrics};
use execd_budget::Budget;
use prometheus::core::Collector as _;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, TextEncoder};

pub use self::host_metrics::{HostSampler, PERIOD, of_sandbox};
pub use self::http::RequestTimer;
pub use self::otlp::{Collector, Exporter};

static RELOADS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Changes to the configuration files that were applied or refused.";
    metrics::counter("execd_config_reloads_total", help, "result", &["success", "error"])
});

pub fn count_reload(succeeded: bool) {
    RELOADS.with_label_values(&[if succeeded { "success" } else { "error" }]).inc();
}

/// All counters and histograms.
fn recorded() -> Vec<MetricFamily> {
    [metrics::collect(), http::collect(), RELOADS.collect()].into_iter().flatten().collect()
}

fn count_sessions(sessions: &Sessions, status: Status) -> u64 {
    sessions.list().iter().filter(|session| session.summary().status == status).count() as u64
}

fn gauge(name: &str, help: &str, label: &str, values: &[(&str, u64)]) -> Vec<MetricFamily> {
    let gauge = IntGaugeVec::new(Opts::new(name, help), &[label]).expect("the names are valid");
    for (label, value) in values {
        gauge.with_label_values(&[label]).set(value.cast_signed());
    }
    gauge.collect()
}

fn open_fds() -> u64 {
    // Counting takes a descriptor, so it fails when all are in use.
    let count = procfs::process::Process::myself().and_then(|daemon| daemon.fd_count());
    count.map_or(execd_budget::DESCRIPTORS.limit(), |count| count as u64)
}

fn budgets() -> Vec<MetricFamily> {
    let each = |value: fn(&Budget) -> u64| -> Vec<_> {
        execd_budget::ALL.iter().map(|budget| (budget.setting, value(budget))).collect()
    };
    let mut used = each(Budget::used);
    used.retain(|(setting, _)| *setting != execd_budget::DESCRIPTORS.setting);
    used.push((execd_budget::DESCRIPTORS.setting, open_fds()));
    let limits: Vec<_> = each(Budget::limit).into_iter().filter(|(_, limit)| *limit != u64::MAX).collect();
    let help = "Requests that were refused because a budget was used up.";
    let refusals = metrics::counter("execd_budget_refusals_total", help, "setting", &[]);
    for (setting, count) in each(Budget::refusals) {
        refusals.with_label_values(&[setting]).inc_by(count);
    }
    let families = [
        gauge("execd_budget_used", "What is in use of each budget.", "setting", &used),
        gauge("execd_budget_limit", "The limit of each budget that has one.", "setting", &limits),
        refusals.collect(),
    ];
    families.into_iter().flatten().collect()
}

/// Every metric, in Prometheus's text format.
pub fn exposition(sessions: &Sessions) -> String {
    let states = [("active", Status::Active), ("dead", Status::Dead), ("destroyed", Status::Destroyed)]
        .map(|(name, status)| (name, count_sessions(sessions, status)));
    let layers = sessions.layer_bytes();
    let layers = [("disk", layers.on_disk), ("memory", layers.in_memory)];
    let families = [
        gauge("execd_build_info", "The daemon's version.", "version", &[(env!("CARGO_PKG_VERSION"), 1)]),
        gauge("execd_sessions", "Isolated sessions, retained ones included.", "state", &states),
        gauge("execd_layer_bytes", "Size of all sessions' layers.", "medium", &layers),
        sessions.images().metrics(),
        budgets(),
        recorded(),
    ];
    let families: Vec<_> =
        families.into_iter().flatten().filter(|family| !family.get_metric().is_empty()).collect();
    TextEncoder::new().encode_to_string(&families).expect("each family has a name and a metric")
}
