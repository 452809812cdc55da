//! The path of every route. A `{name}` stands for one segment.

pub const PING: &str = "/ping";
pub const READY: &str = "/ready";
pub const INIT: &str = "/internal/init";
pub const OPENAPI: &str = "/openapi.json";
pub const METRICS: &str = "/metrics";
pub const METRICS_PROMETHEUS: &str = "/metrics/prometheus";
pub const METRICS_WATCH: &str = "/metrics/watch";
pub const PROXY: &str = "/proxy/{port}/{rest}";

pub const CAPABILITIES: &str = "/v1/isolated/capabilities";
pub const CREATE_SESSION: &str = "/v1/isolated/session";
pub const RUN_ONCE: &str = "/v1/isolated/run";
pub const SESSIONS: &str = "/v1/isolated/sessions";
pub const SESSION: &str = "/v1/isolated/session/{session_id}";
pub const START_RUN: &str = "/v1/isolated/session/{session_id}/run";
pub const RUN: &str = "/v1/isolated/session/{session_id}/runs/{run_id}";
pub const RUN_LOGS: &str = "/v1/isolated/session/{session_id}/runs/{run_id}/logs";
pub const CHANGES: &str = "/v1/isolated/session/{session_id}/changes";
pub const DIFF: &str = "/v1/isolated/session/{session_id}/diff";
pub const COMMIT: &str = "/v1/isolated/session/{session_id}/commit";
pub const RESET: &str = "/v1/isolated/session/{session_id}/reset";
pub const REFRESH: &str = "/v1/isolated/session/{session_id}/refresh";
pub const CHECKPOINTS: &str = "/v1/isolated/session/{session_id}/checkpoints";
pub const CHECKPOINT: &str = "/v1/isolated/session/{session_id}/checkpoints/{checkpoint_id}";
pub const ROLLBACK: &str = "/v1/isolated/session/{session_id}/rollback";
pub const FORK: &str = "/v1/isolated/session/{session_id}/fork";
pub const SESSION_SNAPSHOTS: &str = "/v1/isolated/session/{session_id}/snapshots";
pub const WATCH: &str = "/v1/isolated/session/{session_id}/watch";
pub const NETWORK: &str = "/v1/isolated/session/{session_id}/network";
pub const NETWORK_DENIED: &str = "/v1/isolated/session/{session_id}/network/denied";
pub const SESSION_PROXY: &str = "/v1/isolated/session/{session_id}/proxy/{port}/{rest}";

pub const SANDBOXES: &str = "/v1/sandboxes";
pub const SANDBOX: &str = "/v1/sandboxes/{sandbox_id}";
pub const ENDPOINT: &str = "/v1/sandboxes/{sandbox_id}/endpoints/{port}";
pub const SANDBOX_METADATA: &str = "/v1/sandboxes/{sandbox_id}/metadata";
pub const RENEW: &str = "/v1/sandboxes/{sandbox_id}/renew-expiration";
pub const PAUSE: &str = "/v1/sandboxes/{sandbox_id}/pause";
pub const RESUME: &str = "/v1/sandboxes/{sandbox_id}/resume";
pub const SANDBOX_POLICY: &str = "/v1/sandboxes/{sandbox_id}/networkpolicy";
pub const SANDBOX_PROXY: &str = "/v1/sandboxes/{sandbox_id}/proxy/{port}/{rest}";
pub const SDK_EVENTS: &str = "/v1/metrics/events";

pub const IMAGES: &str = "/v1/images";
pub const PULL_IMAGE: &str = "/v1/images/pull";
pub const PUSH_IMAGE: &str = "/v1/images/push";
pub const LOAD_IMAGE: &str = "/v1/images/load";
pub const SAVE_IMAGE: &str = "/v1/images/save";
pub const SNAPSHOTS: &str = "/v1/snapshots";
pub const SNAPSHOT: &str = "/v1/snapshots/{snapshot_id}";
pub const SANDBOX_SNAPSHOTS: &str = "/v1/sandboxes/{sandbox_id}/snapshots";

/// The file routes that follow are served with no prefix, under this one, and under `SESSION`.
pub const IDENTITY: &str = "/v1/filesystem/{uid}/{gid}";
pub const FILES: &str = "/files";
pub const FILES_INFO: &str = "/files/info";
pub const FILES_SEARCH: &str = "/files/search";
pub const FILES_DOWNLOAD: &str = "/files/download";
pub const FILES_UPLOAD: &str = "/files/upload";
pub const FILES_MOVE: &str = "/files/mv";
pub const FILES_PERMISSIONS: &str = "/files/permissions";
pub const FILES_REPLACE: &str = "/files/replace";
pub const DIRECTORIES: &str = "/directories";
pub const DIRECTORIES_LIST: &str = "/directories/list";

pub const COMMAND: &str = "/command";
pub const COMMAND_STATUS: &str = "/command/status/{command_id}";
pub const COMMAND_LOGS: &str = "/command/{command_id}/logs";
pub const COMMAND_EVENTS: &str = "/command/{command_id}/events";
pub const CREATE_SHELL: &str = "/session";
pub const SHELL: &str = "/session/{shell_id}";
pub const SHELL_RUN: &str = "/session/{shell_id}/run";

pub const CODE: &str = "/code";
pub const CREATE_CONTEXT: &str = "/code/context";
pub const CONTEXTS: &str = "/code/contexts";
pub const CONTEXT: &str = "/code/contexts/{context_id}";

pub const CREATE_TERMINAL: &str = "/pty";
pub const TERMINAL: &str = "/pty/{terminal_id}";
pub const TERMINAL_SOCKET: &str = "/pty/{terminal_id}/ws";

/// Whether `path` belongs to OpenSandbox's lifecycle API.
pub fn is_lifecycle(path: &str) -> bool {
    [SANDBOXES, "/v1/snapshots", SDK_EVENTS].iter().any(|start| path.starts_with(start))
}

/// The name in a segment of the form `{name}`.
pub fn parameter_name(segment: &str) -> Option<&str> {
    segment.strip_prefix('{')?.strip_suffix('}')
}

/// Puts `values` in the place of the parameters of `path`, in order. It does not escape them.
pub fn fill(path: &str, values: &[&str]) -> String {
    let mut values = values.iter().copied();
    let segments = path.split('/').map(|segment| match parameter_name(segment) {
        Some(_) => values.next().expect("each parameter has a value"),
        None => segment,
    });
    segments.collect::<Vec<_>>().join("/")
}
