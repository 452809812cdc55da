//! What a create request gets for the fields that it leaves out.

use std::time::Duration;

use execd_conf::{Profile, Settings, WorkspaceMode};

/// The two shapes of a create request. Each keeps the defaults that its users expect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestForm {
    /// Fields under `isolation`, as the specification has them.
    Nested,
    /// Fields at the top, as the official SDKs send them.
    Flat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defaults {
    pub workspace_mode: WorkspaceMode,
    pub filter_secrets: bool,
    pub persist: bool,
    pub layer_max_bytes: u64,
    /// Zero means none, here and in `run_timeout`.
    pub idle_timeout: Duration,
    pub run_timeout: Duration,
}

impl Defaults {
    pub fn new(form: RequestForm, profile: Profile, settings: &Settings) -> Self {
        let nested = form == RequestForm::Nested;
        let is_permissive = nested && profile == Profile::Balanced;
        let if_nested = |seconds| Duration::from_secs(if nested { seconds } else { 0 });
        Self {
            workspace_mode: if is_permissive { WorkspaceMode::Rw } else { WorkspaceMode::Overlay },
            filter_secrets: !is_permissive,
            persist: !nested,
            layer_max_bytes: settings.upper_max_bytes.ceiling().min(if nested { 2 << 30 } else { u64::MAX }),
            idle_timeout: settings.idle_timeout.map_or(if_nested(1800), |span| span.0),
            run_timeout: settings.run_timeout.map_or(if_nested(300), |span| span.0),
        }
    }
}
