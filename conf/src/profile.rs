//! Profiles, and what a create request gets for the fields that it leaves out.

use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::settings::Settings;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    #[default]
    Strict,
    Balanced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkspaceMode {
    Rw,
    Overlay,
    Ro,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UidMode {
    #[default]
    Setpriv,
    Userns,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EnvMode {
    #[default]
    Deny,
    Allow,
}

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
        let open = nested && profile == Profile::Balanced;
        let if_nested = |seconds| Duration::from_secs(if nested { seconds } else { 0 });
        Self {
            workspace_mode: if open { WorkspaceMode::Rw } else { WorkspaceMode::Overlay },
            filter_secrets: !open,
            persist: !nested,
            layer_max_bytes: settings.upper_max_bytes.ceiling().min(if nested { 2 << 30 } else { u64::MAX }),
            idle_timeout: settings.idle_timeout.map_or(if_nested(1800), |span| span.0),
            run_timeout: settings.run_timeout.map_or(if_nested(300), |span| span.0),
        }
    }
}

/// Whether a variable's name suggests a credential.
pub fn is_secret_variable(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    ["_API_KEY", "_TOKEN", "_SECRET", "_PASSWORD"].iter().any(|suffix| name.ends_with(suffix))
        || ["AWS_", "ALI_", "ALIYUN_", "K8S_", "KUBE_"].iter().any(|prefix| name.starts_with(prefix))
}

/// Whether a variable configures the daemon. These never pass into an isolated session.
pub fn is_daemon_variable(name: &str) -> bool {
    static SECRETS: LazyLock<Vec<&str>> = LazyLock::new(|| Settings::secret_variables().collect());
    name.starts_with("EXECD_") || name == "JUPYTER_HOST" || SECRETS.contains(&name)
}
