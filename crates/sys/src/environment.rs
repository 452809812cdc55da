//! The variables that the daemon passes on: its own, and on top of them those of the latest runtime init.

use std::ffi::{OsStr, OsString};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::process::Environment;

/// No child inherits these. With them, it would have the token, or a daemon that it starts would run our hooks.
const PRIVATE: [&str; 5] = [
    "EXECD_ACCESS_TOKEN",
    "OPENSANDBOX_LIFECYCLE",
    "EXECD_LIFECYCLE_CONFIG",
    "EXECD_RUNTIME_INIT",
    "EXECD_INIT_AUTH",
];
const ALSO_RESERVED: [&str; 4] = ["JUPYTER_HOST", "JUPYTER_TOKEN", "EXECD_ISOLATION_CONFIG", "EXECD_ENVS"];

/// Changing the real environment is unsound once there are threads.
static BOUND: RwLock<Environment> = RwLock::new(Environment::new());
static VERSION: AtomicU64 = AtomicU64::new(0);

/// Whether a runtime init may not set this variable, and a hook does not get it.
pub fn is_reserved(name: &OsStr) -> bool {
    PRIVATE.iter().chain(&ALSO_RESERVED).any(|reserved| name.eq_ignore_ascii_case(reserved))
}

fn is_private(name: &OsStr) -> bool {
    PRIVATE.iter().any(|private| name == *private)
}

/// Replaces the variables of the last call as a whole.
pub fn bind(variables: Environment) {
    *BOUND.write() = variables;
    VERSION.fetch_add(1, Ordering::SeqCst);
}

/// Changes after `variables` has.
pub fn version() -> u64 {
    VERSION.load(Ordering::SeqCst)
}

pub fn variables() -> Environment {
    std::env::vars_os().filter(|(name, _)| !is_private(name)).chain(BOUND.read().clone()).collect()
}

pub fn variable(name: impl AsRef<OsStr>) -> Option<OsString> {
    let name = name.as_ref();
    BOUND.read().get(name).cloned().or_else(|| std::env::var_os(name).filter(|_| !is_private(name)))
}

/// The id that the control plane knows this container by.
pub fn sandbox_id() -> Option<String> {
    variable("OPENSANDBOX_ID")?.into_string().ok().filter(|id| !id.is_empty())
}
