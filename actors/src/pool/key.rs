//! The key under which the pool keeps warm sandboxes, and the one that a create gets by default.

use std::path::PathBuf;

use execd_bwrap::{Limits, Root, SandboxConfig};
use execd_conf::{Settings, UidMode};
use execd_sys::process::Identity;

use super::image::ImageUser;
use crate::spec::{EnvSpec, caches, identity};

/// The settings that cannot change once the sandbox has started. The key of the pool's warm sandboxes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxKey {
    pub sandbox_config: SandboxConfig,
    pub env: EnvSpec,
    /// Whether `XDG_CACHE_HOME` is made to point into the home.
    pub moves_cache: bool,
    /// Whether a workspace is a subdirectory of a git repository.
    pub in_repository: bool,
}

/// The key of a create with no options. This blocks.
pub fn default_key(settings: &Settings) -> SandboxKey {
    let limits = crate::spec::limits(settings, None, None, None).unwrap_or_default();
    let sandbox_config = sandbox_config(settings, None, None, UidMode::Setpriv, limits);
    let env = EnvSpec::default();
    SandboxKey {
        moves_cache: caches::must_move_to_home(&sandbox_config, &env, None),
        in_repository: false,
        sandbox_config,
        env,
    }
}

/// The default configuration, for this identity and these limits.
/// This blocks only through `lookup`.
pub fn sandbox_config(
    settings: &Settings,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: UidMode,
    limits: Limits,
) -> SandboxConfig {
    let (identity, home) = identity::resolve(&Root::Host, uid, gid, mode);
    config_on(Root::Host, identity, home, settings, limits)
}

/// The same, for a sandbox on an image.
pub fn image_config(settings: &Settings, user: ImageUser, mode: UidMode, limits: Limits) -> SandboxConfig {
    let ImageUser { uid, gid, groups, home, .. } = user;
    let identity = Identity { uid, gid, mapped: mode == UidMode::Userns };
    SandboxConfig { groups, ..config_on(Root::Image, identity, Some(home), settings, limits) }
}

fn config_on(
    root: Root,
    identity: Identity,
    home: Option<PathBuf>,
    settings: &Settings,
    limits: Limits,
) -> SandboxConfig {
    // Scratch files count as memory and outlive their writer. They must leave room for a shell.
    let scratch_bytes = limits
        .memory_bytes
        .map_or(settings.scratch_max_bytes.0, |memory| settings.scratch_max_bytes.ceiling().min(memory / 2));
    SandboxConfig {
        root,
        share_net: true,
        name_server: None,
        share_tmp: false,
        container: false,
        identity,
        groups: Vec::new(),
        home,
        scratch_bytes,
        limits,
    }
}
