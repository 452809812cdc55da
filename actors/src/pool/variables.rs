//! The variables of a session on the host's root. Like sessions share one list of them.

use std::path::{Path, PathBuf};

use execd_shell::StartEnv;
use execd_sys::environment;
use parking_lot::Mutex;

use super::key::SandboxKey;
use crate::spec::{caches, identity};

/// The latest list, and all that it was made from.
struct Latest {
    version: u64,
    key: SandboxKey,
    home: PathBuf,
    variables: StartEnv,
}

static LATEST: Mutex<Option<Latest>> = Mutex::new(None);

pub fn for_key(key: &SandboxKey, home: &Path) -> StartEnv {
    let version = environment::version();
    if let Some(latest) = &*LATEST.lock()
        && (latest.version, &latest.key, &*latest.home) == (version, key, home)
    {
        return latest.variables.clone();
    }
    let uid = key.sandbox_config.identity.uid;
    let mut variables = identity::environment(environment::variables().into_iter(), &key.env, uid, home);
    if key.in_repository {
        // The workspace is a mount, and git would look no further than its top.
        variables.push(("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into()));
    }
    if key.moves_cache {
        caches::move_to_home(&mut variables, home);
    }
    let variables = StartEnv::from(variables);
    *LATEST.lock() =
        Some(Latest { version, key: key.clone(), home: home.into(), variables: variables.clone() });
    variables
}
