//! What a command or a shell session starts with before its request applies. Everything here blocks.

use std::ffi::{CString, OsStr};
use std::path::{Path, PathBuf};

use execd_bwrap::Root;
use execd_shell::env;
use execd_sys::process::host::inherited_environment;
use execd_sys::process::{Credentials, Environment, own_ids};
use nix::unistd::{Gid, User, getgrouplist};

use crate::error::Error;
use crate::session::{ActivityGuard, Entered, Session};

/// In the home directory, unless the sandbox's variables name another.
const SANDBOX_ENVS_FILE: &str = ".execd-envs";

/// A uid, and perhaps a gid.
pub type Ids = (u32, Option<u32>);

/// The host's settings. A sandbox has its own.
pub struct HostDefaults {
    pub shell: PathBuf,
    pub envs_file: PathBuf,
}

pub struct Defaults {
    pub shell: PathBuf,
    pub env: Environment,
    /// `None` is the daemon's own.
    pub directory: Option<PathBuf>,
    /// `None` is the executor's own user.
    pub user: Option<Credentials>,
}

impl Defaults {
    pub fn find(place: &Entered, host: &HostDefaults, ids: Option<Ids>) -> Result<Self, Error> {
        match place.session() {
            Some((session, activity)) => Self::in_sandbox(session, activity, ids),
            None => Ok(Self::on_host(host, ids)),
        }
    }

    fn on_host(host: &HostDefaults, ids: Option<Ids>) -> Self {
        let account = ids.and_then(|(uid, _)| Root::Host.account(uid));
        let mut inherited = inherited_environment();
        if ids.is_some_and(|(uid, _)| uid != own_ids().0) {
            env::set_account(&mut inherited, account.as_ref().map(|account| (&*account.name, &*account.dir)));
        }
        Self {
            shell: host.shell.clone(),
            env: env::load(inherited, &host.envs_file),
            directory: None,
            user: ids.and_then(|(uid, gid)| host_credentials(uid, gid, account)),
        }
    }

    fn in_sandbox(session: &Session, activity: &ActivityGuard, ids: Option<Ids>) -> Result<Self, Error> {
        let (shell, env) = activity.shell();
        let mut env: Environment = env.into_iter().collect();
        let variable = |name| env.get(OsStr::new(name)).map(Path::new);
        let in_home = || variable("HOME").unwrap_or(Path::new("/")).join(SANDBOX_ENVS_FILE);
        let envs_file = variable(env::FILE_VARIABLE).map_or_else(in_home, Into::into);
        let mut user = None;
        if let Some((uid, gid)) = ids {
            let accounts = activity.accounts()?;
            let account = accounts.user(uid);
            if session.sandbox_config().is_some_and(|config| config.identity.uid != uid) {
                env::set_account(&mut env, account.map(|account| (&*account.name, &*account.home)));
            }
            let gid = gid.or(account.map(|account| account.gid)).unwrap_or(uid);
            user = Some(Credentials { uid, gid, groups: accounts.groups_of(uid, gid) });
        }
        let env = env::load_in(&activity.sandbox().view()?.root, env, &envs_file);
        Ok(Self { shell, env, directory: Some(session.start_directory()), user })
    }

    /// The absolute path of a request's `cwd`, with `~` and variables expanded.
    pub fn resolve(&self, cwd: &str) -> Result<PathBuf, Error> {
        let base = self.directory.as_deref().unwrap_or(Path::new("."));
        Ok(std::path::absolute(base.join(env::expand_directory(cwd, &self.env)?))?)
    }
}

/// The ids and groups to switch to. `None` if an unprivileged daemon is asked for its own ids.
fn host_credentials(uid: u32, gid: Option<u32>, account: Option<User>) -> Option<Credentials> {
    let (own_uid, own_gid) = own_ids();
    if own_uid != 0 && uid == own_uid && gid.is_none_or(|gid| gid == own_gid) {
        return None;
    }
    // Never the daemon's group, which is often root's.
    let gid = gid.or(account.as_ref().map(|account| account.gid.as_raw())).unwrap_or(uid);
    let groups =
        account.and_then(|account| getgrouplist(&CString::new(account.name).ok()?, account.gid).ok());
    Some(Credentials { uid, gid, groups: groups.into_iter().flatten().map(Gid::as_raw).collect() })
}
