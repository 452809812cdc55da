//! The profiles and modes of a session, and which variables must not reach one.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::Settings;

/// `strict` has a private /tmp; `balanced` shares the host's; `container` has the privileges of a
/// default Docker container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    #[default]
    Strict,
    Balanced,
    Container,
}

/// `overlay` is copy-on-write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkspaceMode {
    Rw,
    Overlay,
    Ro,
}

/// Under `setpriv` the ids are real. Under `userns` they stand for the daemon's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UidMode {
    #[default]
    Setpriv,
    Userns,
}

/// Whether `keys` names the variables to withhold, or the only ones to pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EnvMode {
    #[default]
    Deny,
    Allow,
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
