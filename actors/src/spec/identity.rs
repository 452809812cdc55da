//! Who a session runs as, and the home and environment that go with that.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use execd_conf::{EnvMode, UidMode, is_daemon_variable, is_secret_variable};
use execd_sys::process::{Identity, own_ids};
use nix::unistd::{Uid, User};

use super::EnvSpec;

/// These describe the daemon's own shell, or name places that a sandbox hides.
const MISLEADING_INSIDE: [&str; 6] = ["PWD", "OLDPWD", "SHLVL", "_", "TMPDIR", "XDG_RUNTIME_DIR"];

static OWN_HOME: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let uid = Uid::effective();
    let from_variable = std::env::var_os("HOME").and_then(|home| usable_home(home.as_ref(), uid));
    from_variable.or_else(|| usable_home(&User::from_uid(uid).ok()??.dir, uid))
});

/// The identity and its home directory on the host. This may block on the user database.
pub fn resolve(uid: Option<u32>, gid: Option<u32>, mode: UidMode) -> (Identity, Option<PathBuf>) {
    let ((own_uid, own_gid), mapped) = (own_ids(), mode == UidMode::Userns);
    let Some(uid) = uid.filter(|uid| *uid != own_uid) else {
        return (Identity { uid: own_uid, gid: gid.unwrap_or(own_gid), mapped }, OWN_HOME.clone());
    };
    let account = User::from_uid(uid.into()).ok().flatten();
    // Never the daemon's group, which is often root's.
    let gid = gid.or(account.as_ref().map(|account| account.gid.as_raw())).unwrap_or(uid);
    let home = if mapped {
        OWN_HOME.clone()
    } else {
        account.and_then(|account| usable_home(&account.dir, account.uid))
    };
    (Identity { uid, gid, mapped }, home)
}

/// Service accounts have homes such as `/`, `/tmp` or `/usr/sbin`, which must not be overlaid.
fn usable_home(path: &Path, uid: Uid) -> Option<PathBuf> {
    let real = std::fs::canonicalize(path).ok()?;
    let meta = std::fs::metadata(&real).ok()?;
    (meta.is_dir() && meta.uid() == uid.as_raw() && meta.mode() & 0o002 == 0 && real.parent().is_some())
        .then_some(real)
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
    if !variables.iter().any(|(name, _)| name == "LANG") {
        variables.push(("LANG".into(), "C.UTF-8".into()));
    }
    variables.push(("HOME".into(), home.into()));
    variables
}
