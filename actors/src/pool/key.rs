//! The key under which the pool keeps warm sandboxes, and the one that a create gets by default.

use execd_bwrap::{Limits, Root, SandboxConfig};
use execd_conf::{Settings, UidMode};

use crate::spec::{EnvSpec, identity};

/// The settings that cannot change once the sandbox has started. The key of the pool's warm sandboxes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxKey {
    pub sandbox_config: SandboxConfig,
    pub env: EnvSpec,
}

/// The key of a create with no options. This blocks.
pub fn default_key(settings: &Settings) -> SandboxKey {
    let limits = crate::spec::limits(settings, None, None, None).unwrap_or_default();
    SandboxKey {
        sandbox_config: sandbox_config(settings, None, None, UidMode::Setpriv, limits),
        env: EnvSpec::default(),
    }
}

/// The default configuration, for this identity and these limits. This blocks.
pub fn sandbox_config(
    settings: &Settings,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: UidMode,
    limits: Limits,
) -> SandboxConfig {
    let root = Root::Host;
    let (identity, home) = identity::resolve(&root, uid, gid, mode);
    // Scratch files count as memory and outlive their writer. They must leave room for a shell.
    let scratch_bytes = limits
        .memory_bytes
        .map_or(settings.scratch_max_bytes.0, |memory| settings.scratch_max_bytes.ceiling().min(memory / 2));
    SandboxConfig {
        root,
        share_net: true,
        share_tmp: false,
        container: false,
        identity,
        groups: Vec::new(),
        home,
        scratch_bytes,
        limits,
    }
}
