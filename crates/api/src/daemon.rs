//! The daemon's address, and its host's load.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Endpoint {
    /// A URL without its scheme
    pub endpoint: String,
    /// To send with each request
    pub headers: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct HostMetrics {
    pub cpu_count: usize,
    #[schemars(range(min = 0, max = 100))]
    pub cpu_used_pct: f64,
    pub mem_total_mib: f64,
    pub mem_used_mib: f64,
    /// Unix milliseconds
    pub timestamp: u64,
}
