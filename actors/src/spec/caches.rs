//! The directories that inherited variables name, and that tools expect to write to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use execd_bwrap::{Layout, Root, SandboxConfig, usable_cache};
use execd_conf::EnvMode;

use super::EnvSpec;

const XDG_CACHE_HOME: &str = "XDG_CACHE_HOME";

/// Each takes the place of a directory in the home, which a session can write to.
const VARIABLES: [&str; 18] = [
    XDG_CACHE_HOME,
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_STATE_HOME",
    "CARGO_HOME",
    "CCACHE_DIR",
    "GOCACHE",
    "GOMODCACHE",
    "GOPATH",
    "GRADLE_USER_HOME",
    "HF_HOME",
    "NPM_CONFIG_CACHE",
    "npm_config_cache",
    "PIP_CACHE_DIR",
    "POETRY_CACHE_DIR",
    "RUSTUP_HOME",
    "UV_CACHE_DIR",
    "YARN_CACHE_FOLDER",
];

static OWN: LazyLock<Vec<(&str, PathBuf)>> = LazyLock::new(|| {
    let given = VARIABLES.into_iter().filter_map(|name| Some((name, PathBuf::from(std::env::var_os(name)?))));
    given.filter(|(_, path)| path.is_absolute()).collect()
});

/// Those of the variables that a session inherits, with their values.
fn inherited<'a>(config: &SandboxConfig, env: &'a EnvSpec) -> impl Iterator<Item = (&'a str, &'a Path)> {
    let inherits = config.root == Root::Host;
    let passes =
        move |name: &str| inherits && env.keys.iter().any(|key| key == name) == (env.mode == EnvMode::Allow);
    OWN.iter().map(|(name, path)| (*name, path.as_path())).filter(move |(name, _)| passes(name))
}

/// The directories to overlay, so that a session finds what the host has cached and can add to it.
/// This blocks only through `lookup`.
pub fn to_overlay(config: &SandboxConfig, env: &EnvSpec) -> Vec<PathBuf> {
    inherited(config, env).filter_map(|(_, path)| usable_cache(path, config)).collect()
}

/// Whether the session could not write where `XDG_CACHE_HOME` points, even with an overlay.
/// This blocks only through `lookup`.
pub fn must_move_to_home(config: &SandboxConfig, env: &EnvSpec, layout: Option<&Layout>) -> bool {
    inherited(config, env).any(|(name, path)| {
        name == XDG_CACHE_HOME
            && !config.home.as_ref().is_some_and(|home| path.starts_with(home))
            && !layout.is_some_and(|layout| layout.is_writable_at(path))
            && usable_cache(path, config).is_none()
    })
}

pub fn move_to_home(variables: &mut [(OsString, OsString)], home: &Path) {
    for (_, value) in variables.iter_mut().filter(|(name, _)| name == XDG_CACHE_HOME) {
        *value = home.join(".cache").into();
    }
}
