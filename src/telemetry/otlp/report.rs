//! Puts our metrics under the names that OpenSandbox's daemon exports.

use std::time::{SystemTime, UNIX_EPOCH};

use execd_actors::metrics::{EXECUTION_DURATION, OPERATION_DURATION};
use execd_actors::{Sessions, Status};
use prometheus::proto::{LabelPair, Metric as Series, MetricFamily};

use super::options::Options;
use super::proto::{
    CUMULATIVE, DELTA, ExportRequest, Histogram, HistogramPoint, KeyValue, Metric, NumberPoint, Numbers,
    Resource, ResourceMetrics, Scope, ScopeMetrics,
};
use crate::telemetry::http::{FILE_DURATION, REQUEST_DURATION};
use crate::telemetry::{HostSampler, count_sessions, host_metrics, recorded};

/// The attributes that a series is exported with, or `None` to leave it out.
type Relabel = fn(&[LabelPair]) -> Option<Vec<KeyValue>>;

const HISTOGRAMS: [(&str, &str, Relabel); 4] = [
    ("execd.http.request.duration", REQUEST_DURATION, of_request),
    ("execd.execution.duration", EXECUTION_DURATION, of_operation),
    ("execd.filesystem.operations.duration", FILE_DURATION, of_operation),
    ("execd.isolation.run.duration", OPERATION_DURATION, of_isolated_run),
];

fn label<'a>(labels: &'a [LabelPair], name: &str) -> &'a str {
    labels.iter().find(|label| label.name() == name).map_or("", LabelPair::value)
}

fn of_request(labels: &[LabelPair]) -> Option<Vec<KeyValue>> {
    Some(vec![
        KeyValue::text("http_method", label(labels, "method")),
        KeyValue::text("http_route", label(labels, "route")),
        KeyValue::number("http_status_code", label(labels, "status").parse().ok()),
    ])
}

fn of_operation(labels: &[LabelPair]) -> Option<Vec<KeyValue>> {
    let result = if label(labels, "result") == "success" { "success" } else { "failure" };
    Some(vec![KeyValue::text("operation", label(labels, "operation")), KeyValue::text("result", result)])
}

fn of_isolated_run(labels: &[LabelPair]) -> Option<Vec<KeyValue>> {
    (label(labels, "operation") == "run").then(|| vec![KeyValue::text("result", label(labels, "result"))])
}

/// The histograms at one moment. An export holds the difference between two of these.
pub struct Reading {
    unix_nanos: u64,
    families: Vec<MetricFamily>,
}

impl Reading {
    pub fn take() -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX), families: recorded() }
    }

    fn series(&self, name: &str) -> &[Series] {
        self.families.iter().find(|family| family.name() == name).map_or(&[], MetricFamily::get_metric)
    }
}

pub struct Report<'a> {
    pub options: &'a Options,
    /// Every point carries these.
    pub attributes: &'a [KeyValue],
    /// When the first reading was taken.
    pub origin: &'a Reading,
    pub before: &'a Reading,
    pub now: &'a Reading,
}

impl Report<'_> {
    /// This blocks.
    pub fn request(&self, sessions: &Sessions, host: &HostSampler) -> ExportRequest {
        let histograms =
            HISTOGRAMS.into_iter().filter_map(|(name, ours, relabel)| self.histogram(name, ours, relabel));
        let service =
            KeyValue::text("service.name", concat!("opensandbox-execd-", env!("CARGO_PKG_VERSION")));
        let mut attributes = [&[service], self.attributes].concat();
        add_missing(&mut attributes, &self.options.resource);
        ExportRequest {
            resource_metrics: ResourceMetrics {
                resource: Resource { attributes },
                scope_metrics: ScopeMetrics {
                    scope: Scope { name: "opensandbox/execd".into() },
                    metrics: histograms.chain(self.numbers(sessions, host)).collect(),
                },
            },
        }
    }

    fn with_common(&self, mut own: Vec<KeyValue>) -> Vec<KeyValue> {
        add_missing(&mut own, self.attributes);
        own
    }

    fn histogram(&self, name: &str, ours: &str, relabel: Relabel) -> Option<Metric> {
        let point = |series: &Series| {
            let now = series.get_histogram();
            let earlier =
                self.before.series(ours).iter().find(|earlier| earlier.get_label() == series.get_label());
            let before = earlier.map(|earlier| earlier.get_histogram().clone()).unwrap_or_default();
            let count =
                Some(now.get_sample_count() - before.get_sample_count()).filter(|count| *count > 0)?;
            // Prometheus's buckets each include all below them. OTLP's do not, and end with an open one.
            let up_to = now.get_bucket().iter().enumerate().map(|(index, bucket)| {
                bucket.cumulative_count()
                    - before.get_bucket().get(index).map_or(0, |bucket| bucket.cumulative_count())
            });
            let mut below = 0;
            Some(HistogramPoint {
                start_time_unix_nano: self.before.unix_nanos,
                time_unix_nano: self.now.unix_nanos,
                count,
                sum: Some((now.get_sample_sum() - before.get_sample_sum()) * 1000.0),
                bucket_counts: up_to
                    .chain([count])
                    .map(|total| total - std::mem::replace(&mut below, total))
                    .collect(),
                explicit_bounds: now
                    .get_bucket()
                    .iter()
                    .map(|bucket| bucket.upper_bound() * 1000.0)
                    .collect(),
                attributes: self.with_common(relabel(series.get_label())?),
            })
        };
        let data_points: Vec<_> = self.now.series(ours).iter().filter_map(point).collect();
        let aggregation_temporality = if self.options.is_cumulative { CUMULATIVE } else { DELTA };
        (!data_points.is_empty()).then(|| Metric {
            name: name.into(),
            unit: "ms".into(),
            histogram: Some(Histogram { data_points, aggregation_temporality }),
            ..Metric::default()
        })
    }

    fn point(&self, value: u64, attribute: Option<(&str, &str)>) -> NumberPoint {
        NumberPoint {
            start_time_unix_nano: self.origin.unix_nanos,
            time_unix_nano: self.now.unix_nanos,
            as_double: None,
            as_int: Some(value.cast_signed()),
            attributes: self
                .with_common(attribute.iter().map(|(key, value)| KeyValue::text(key, value)).collect()),
        }
    }

    /// A figure that this host does not give is left out.
    fn numbers(&self, sessions: &Sessions, host: &HostSampler) -> impl Iterator<Item = Metric> {
        let gauge = |name: &str, unit: &str, data_points| Metric {
            name: name.into(),
            unit: unit.into(),
            gauge: Some(Numbers { data_points, ..Numbers::default() }),
            ..Metric::default()
        };
        let plain = |name, unit, value| gauge(name, unit, vec![self.point(value, None)]);
        let layers = sessions.layer_bytes();
        let (total, available) = host_metrics::memory_bytes();
        let processes = procfs::process::all_processes().ok().map(|all| all.count() as u64);
        let cpu = host.snapshot().ok().map(|snapshot| NumberPoint {
            as_double: Some(snapshot.cpu_used_pct),
            as_int: None,
            ..self.point(0, None)
        });
        let sockets =
            ["tcp", "udp"].map(|protocol| self.point(count_sockets(protocol), Some(("protocol", protocol))));
        let traffic = procfs::net::dev_status().ok().map(|devices| Numbers {
            data_points: vec![
                self.point(devices.values().map(|device| device.recv_bytes).sum(), Some(("direction", "in"))),
                self.point(
                    devices.values().map(|device| device.sent_bytes).sum(),
                    Some(("direction", "out")),
                ),
            ],
            aggregation_temporality: CUMULATIVE,
            is_monotonic: true,
        });
        let traffic = traffic.map(|sum| Metric {
            name: "execd.system.network.io.bytes".into(),
            unit: "By".into(),
            sum: Some(sum),
            ..Metric::default()
        });
        [
            Some(plain("execd.isolation.session.count", "", count_sessions(sessions, Status::Active))),
            Some(plain("execd.isolation.upper.usage_bytes", "By", layers.on_disk + layers.in_memory)),
            Some(plain("execd.system.memory.usage_bytes", "By", total.saturating_sub(available))),
            processes.map(|count| plain("execd.system.process.count", "", count)),
            cpu.map(|point| gauge("execd.system.cpu.usage", "%", vec![point])),
            Some(gauge("execd.system.network.connections.active", "", sockets.into())),
            traffic,
        ]
        .into_iter()
        .flatten()
    }
}

fn add_missing(attributes: &mut Vec<KeyValue>, more: &[KeyValue]) {
    for candidate in more {
        if attributes.iter().all(|attribute| attribute.key != candidate.key) {
            attributes.push(candidate.clone());
        }
    }
}

/// Over IPv4 and IPv6. Each table has a heading, then a line for each socket.
fn count_sockets(protocol: &str) -> u64 {
    let tables = ["", "6"]
        .iter()
        .flat_map(|version| std::fs::read_to_string(format!("/proc/net/{protocol}{version}")));
    tables.map(|table| table.lines().skip(1).count() as u64).sum()
}
