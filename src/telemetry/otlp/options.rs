//! OpenTelemetry's variables that have no setting. They may be meant for the workload, so a bad value
//! is ignored with a warning, as their specification asks.

use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::proto::KeyValue;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Options {
    pub timeout: Duration,
    pub uses_gzip: bool,
    pub is_cumulative: bool,
    pub resource: Vec<KeyValue>,
}

impl Options {
    /// `None` if a variable turns the export off.
    pub fn from_environment() -> Option<Self> {
        let is_disabled = read("OTEL_SDK_DISABLED", |text| text.to_ascii_lowercase().parse().ok());
        let is_unwanted = read("OTEL_METRICS_EXPORTER", |list| {
            Some(list.split(',').all(|name| !name.trim().eq_ignore_ascii_case("otlp")))
        });
        // An endpoint that was given to the daemon alone is not the workload's to switch off.
        let shares_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"]
            .iter()
            .any(|name| std::env::var_os(name).is_some_and(|url| !url.is_empty()));
        if shares_endpoint && (is_disabled == Some(true) || is_unwanted == Some(true)) {
            tracing::info!("OTEL_SDK_DISABLED or OTEL_METRICS_EXPORTER turns the export of metrics off");
            return None;
        }
        // There is no other protocol to choose, so this only warns.
        exporter_option("PROTOCOL", |text| choose(text, &[("http/protobuf", ())]));
        let timeout = exporter_option("TIMEOUT", |text| match text.parse::<u32>().ok()? {
            0 => Some(Duration::MAX),
            milliseconds => Some(Duration::from_millis(milliseconds.into())),
        });
        let uses_gzip =
            exporter_option("COMPRESSION", |text| choose(text, &[("gzip", true), ("none", false)]));
        let is_cumulative = read("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", |text| {
            choose(text, &[("cumulative", true), ("delta", false), ("lowmemory", false)])
        });
        Some(Self {
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            uses_gzip: uses_gzip.unwrap_or(false),
            is_cumulative: is_cumulative.unwrap_or(false),
            resource: read("OTEL_RESOURCE_ATTRIBUTES", parse_attributes).unwrap_or_default(),
        })
    }
}

fn read<T>(variable: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = std::env::var(variable).ok().filter(|text| !text.trim().is_empty())?;
    let value = parse(text.trim());
    if value.is_none() {
        tracing::warn!(variable, "the export of metrics ignores a value that it does not support");
    }
    value
}

/// The variable for metrics overrides the one for all signals.
fn exporter_option<T>(suffix: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    ["METRICS_", ""].iter().find_map(|signal| read(&format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"), &parse))
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
}

fn parse_attributes(list: &str) -> Option<Vec<KeyValue>> {
    let attribute = |entry: &str| {
        let (name, value) = entry.split_once('=').filter(|(name, _)| !name.trim().is_empty())?;
        Some(KeyValue::text(name.trim(), &percent_decode_str(value.trim()).decode_utf8().ok()?))
    };
    list.split(',').filter(|entry| !entry.trim().is_empty()).map(attribute).collect()
}
