//! Who a session runs as, and the home and environment that go with that.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use execd_bwrap::Root;
use execd_conf::{EnvMode, UidMode, is_daemon_variable, is_secret_variable};
use execd_sys::process::{Identity, own_ids};

use super::EnvSpec;

/// These describe the daemon's own shell, or name places that a sandbox hides.
const MISLEADING_INSIDE: [&str; 6] = ["PWD", "OLDPWD", "SHLVL", "_", "TMPDIR", "XDG_RUNTIME_DIR"];

/// The start-up probes come to it first, so it is never found under `lookup::without_blocking`.
static OWN_HOST_HOME: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let (uid, _) = own_ids();
    let from_variable = std::env::var_os("HOME").and_then(|home| Root::Host.usable_home(home.as_ref(), uid));
    from_variable.or_else(|| Root::Host.usable_home(&Root::Host.account(uid)?.dir, uid))
});

/// The identity, and its home directory in `root`. This may block on the user database.
pub fn resolve(
    root: &Root,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: UidMode,
) -> (Identity, Option<PathBuf>) {
    let (own_uid, own_gid) = own_ids();
    let mapped = mode == UidMode::Userns;
    let Some(uid) = uid.filter(|uid| *uid != own_uid) else {
        return (Identity { uid: own_uid, gid: gid.unwrap_or(own_gid), mapped }, own_home(root));
    };
    let account = root.account(uid);
    // Never the daemon's group, which is often root's.
    let gid = gid.or(account.as_ref().map(|account| account.gid.as_raw())).unwrap_or(uid);
    let home =
        if mapped { own_home(root) } else { account.and_then(|account| root.usable_home(&account.dir, uid)) };
    (Identity { uid, gid, mapped }, home)
}

/// The home of the daemon's own user.
fn own_home(root: &Root) -> Option<PathBuf> {
    match root {
        Root::Host => OWN_HOST_HOME.clone(),
        Root::Image => None,
    }
}

/// The daemon's variables that `spec` lists by name.
pub fn allowed_variables(spec: &EnvSpec) -> impl Iterator<Item = (OsString, OsString)> {
    let is_listed =
        |name: &str| name != "HOME" && !is_daemon_variable(name) && spec.keys.iter().any(|key| key == name);
    execd_sys::environment::variables()
        .into_iter()
        .filter(move |(name, _)| is_listed(&name.to_string_lossy()))
}

/// The variables that a session starts with, out of the daemon's `own`.
pub fn environment(
    own: impl Iterator<Item = (OsString, OsString)>,
    spec: &EnvSpec,
    uid: u32,
    home: &Path,
) -> Vec<(OsString, OsString)> {
    let is_other_user = uid != own_ids().0;
    let passes = |name: &str| {
        let listed = spec.keys.iter().any(|key| key == name);
        let misleads =
            MISLEADING_INSIDE.contains(&name) || is_other_user && matches!(name, "USER" | "LOGNAME");
        match spec.mode {
            _ if name == "HOME" || is_daemon_variable(name) => false,
            EnvMode::Allow => listed,
            EnvMode::Deny => !(listed || misleads || spec.filter_secrets && is_secret_variable(name)),
        }
    };
    let mut variables: Vec<_> = own.filter(|(name, _)| passes(&name.to_string_lossy())).collect();
    // A container engine sets it for the daemon.
    for (_, value) in variables.iter_mut().filter(|(name, _)| name == "HOSTNAME") {
        *value = execd_bwrap::HOST_NAME.into();
    }
    if !variables.iter().any(|(name, _)| name == "LANG") {
        variables.push(("LANG".into(), "C.UTF-8".into()));
    }
    variables.push(("HOME".into(), home.into()));
    variables.retain(|(name, _)| name.to_str().is_none_or(|name| !spec.variables.contains_key(name)));
    variables.extend(spec.variables.iter().map(|(name, value)| (name.into(), value.into())));
    variables
}
