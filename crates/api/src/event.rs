//! The events of a run, a command or a cell.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use crate::{Encoding, Time, never_null};

// An event as it is sent. The daemon appends `event_id` to the finished JSON, so that is no field here.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Timestamped{E}", transform = with_event_id)]
pub struct Timestamped<E> {
    #[serde(flatten)]
    pub event: E,
    /// Unix milliseconds
    pub timestamp: u64,
}

fn with_event_id(schema: &mut Schema) {
    if let Some(properties) = schema.get_mut("properties") {
        properties["event_id"] =
            json!({ "type": "string", "description": "Where a command's stream can be resumed" });
    }
}

/// `init` comes first, and `execution_complete` or `error` last. A `ping` comes every 3 s
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(transform = never_null)]
pub enum Event {
    Init {
        /// For a run that has a session of its own
        #[serde(skip_serializing_if = "Option::is_none")]
        session_id: Option<Uuid>,
        /// The id of what runs
        text: String,
    },
    Ping {
        text: String,
    },
    Stdout(Output),
    Stderr(Output),
    ExecutionCount {
        execution_count: u64,
    },
    Result {
        /// Data by MIME type. `text` repeats `text/plain`
        #[serde(serialize_with = "with_text")]
        #[schemars(with = "Map<String, Value>")]
        results: BTreeMap<String, Box<RawValue>>,
    },
    // OpenSandbox's field order differs between isolated runs and the host. So `exit_code` and `reason`
    // are written from `run` for the first, and from the variant for the second. Both are read into the variant.
    ExecutionComplete {
        #[serde(flatten)]
        run: Option<RunReport>,
        /// Milliseconds
        execution_time: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        exit_code: Option<i32>,
    },
    Error {
        #[serde(flatten)]
        run: Option<RunReport>,
        error: Failure,
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<StopReason>,
    },
    /// What a client reads if a newer daemon sends a type that is not listed here.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl Event {
    pub fn init(id: impl ToString) -> Self {
        Self::Init { session_id: None, text: id.to_string() }
    }

    /// An error that does not come from the code that was run.
    pub fn error(name: &str, message: impl ToString) -> Self {
        Self::Error { run: None, error: Failure::new(name, message), reason: None }
    }
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Output {
    /// Given only if it is `base64`
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    pub text: String,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Failure {
    pub ename: String,
    pub evalue: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    pub traceback: Vec<String>,
}

impl Failure {
    pub fn new(name: &str, value: impl ToString) -> Self {
        Self { ename: name.into(), evalue: value.to_string(), exit_code: None, traceback: Vec::new() }
    }
}

// What the last event of an isolated run and its status have in common.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct RunReport {
    pub run_id: Uuid,
    pub started_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<StopReason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StopReason {
    Timeout,
    Interrupted,
    Quota,
    Memory,
}

/// Some SDKs read only `text`, and others only `text/plain`.
fn with_text<S: Serializer>(
    results: &BTreeMap<String, Box<RawValue>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    if let Some(text) = results.get("text/plain").or(results.get("text")) {
        map.serialize_entry("text", text)?;
    }
    for (kind, data) in results.iter().filter(|(kind, _)| *kind != "text") {
        map.serialize_entry(kind, data)?;
    }
    map.end()
}
