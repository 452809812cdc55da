//! The part of OTLP's schema that we use, with its field numbers. See
//! <https://github.com/open-telemetry/opentelemetry-proto/tree/main/opentelemetry/proto>.
//!
//! A member of a `oneof` is an optional field here, which is the same on the wire.

use prost::Message;

/// Values of `AggregationTemporality`.
pub const DELTA: i32 = 1;
pub const CUMULATIVE: i32 = 2;

#[derive(Message)]
pub struct ExportRequest {
    #[prost(message, required, tag = 1)]
    pub resource_metrics: ResourceMetrics,
}

#[derive(Message)]
pub struct ExportResponse {
    #[prost(message, optional, tag = 1)]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
pub struct PartialSuccess {
    #[prost(int64, tag = 1)]
    pub rejected_data_points: i64,
    #[prost(string, tag = 2)]
    pub error_message: String,
}

#[derive(Message)]
pub struct ResourceMetrics {
    #[prost(message, required, tag = 1)]
    pub resource: Resource,
    #[prost(message, required, tag = 2)]
    pub scope_metrics: ScopeMetrics,
}

#[derive(Message)]
pub struct Resource {
    #[prost(message, repeated, tag = 1)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub struct ScopeMetrics {
    #[prost(message, required, tag = 1)]
    pub scope: Scope,
    #[prost(message, repeated, tag = 2)]
    pub metrics: Vec<Metric>,
}

#[derive(Message)]
pub struct Scope {
    #[prost(string, tag = 1)]
    pub name: String,
}

#[derive(Message)]
pub struct Metric {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 3)]
    pub unit: String,
    #[prost(message, optional, tag = 5)]
    pub gauge: Option<Numbers>,
    #[prost(message, optional, tag = 7)]
    pub sum: Option<Numbers>,
    #[prost(message, optional, tag = 9)]
    pub histogram: Option<Histogram>,
}

/// A `Sum`, or with only its points a `Gauge`.
#[derive(Message)]
pub struct Numbers {
    #[prost(message, repeated, tag = 1)]
    pub data_points: Vec<NumberPoint>,
    #[prost(int32, tag = 2)]
    pub aggregation_temporality: i32,
    #[prost(bool, tag = 3)]
    pub is_monotonic: bool,
}

#[derive(Message)]
pub struct NumberPoint {
    #[prost(fixed64, tag = 2)]
    pub start_time_unix_nano: u64,
    #[prost(fixed64, tag = 3)]
    pub time_unix_nano: u64,
    #[prost(double, optional, tag = 4)]
    pub as_double: Option<f64>,
    #[prost(sfixed64, optional, tag = 6)]
    pub as_int: Option<i64>,
    #[prost(message, repeated, tag = 7)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub struct Histogram {
    #[prost(message, repeated, tag = 1)]
    pub data_points: Vec<HistogramPoint>,
    #[prost(int32, tag = 2)]
    pub aggregation_temporality: i32,
}

#[derive(Message)]
pub struct HistogramPoint {
    #[prost(fixed64, tag = 2)]
    pub start_time_unix_nano: u64,
    #[prost(fixed64, tag = 3)]
    pub time_unix_nano: u64,
    #[prost(fixed64, tag = 4)]
    pub count: u64,
    #[prost(double, optional, tag = 5)]
    pub sum: Option<f64>,
    #[prost(fixed64, repeated, tag = 6)]
    pub bucket_counts: Vec<u64>,
    #[prost(double, repeated, tag = 7)]
    pub explicit_bounds: Vec<f64>,
    #[prost(message, repeated, tag = 9)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(message, required, tag = 2)]
    pub value: AnyValue,
}

#[derive(Clone, Message)]
pub struct AnyValue {
    #[prost(string, optional, tag = 1)]
    pub string_value: Option<String>,
    #[prost(int64, optional, tag = 3)]
    pub int_value: Option<i64>,
}

impl KeyValue {
    pub fn text(key: &str, value: &str) -> Self {
        Self { key: key.into(), value: AnyValue { string_value: Some(value.into()), int_value: None } }
    }

    pub fn number(key: &str, value: Option<i64>) -> Self {
        Self { key: key.into(), value: AnyValue { string_value: None, int_value: value } }
    }
}
