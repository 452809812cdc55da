//! Who may have the container profile, and as which user.

use std::ffi::CString;

use execd_bwrap::{Root, SandboxConfig};
use execd_conf::{Settings, UidMode};
use execd_sys::fs::{lookup, may_mount};
use execd_sys::process::{Identity, SubordinateIds, own_ids};
use nix::unistd::getgrouplist;

use crate::error::Error;
use crate::spec::{SessionSpec, identity};

/// Why a container has only one user, if it has. The first call blocks.
pub fn users() -> Result<(), &'static str> {
    if may_mount() { Ok(()) } else { SubordinateIds::find().map(drop) }
}

/// Gives `config` the container profile. This may block on the user database.
pub fn configure(config: &mut SandboxConfig, spec: &SessionSpec, settings: &Settings) -> Result<(), Error> {
    config.container = true;
    if config.root == Root::Host {
        if !settings.allow_container_profile {
            let cause = "on the host's root, the container profile needs the setting allow_container_profile";
            return Err(Error::NotSupported(cause.into()));
        }
        lookup::may_block().map_err(std::io::Error::from)?;
        if !may_mount() && !config.identity.mapped {
            choose_ids_without_root(config, spec)?;
        }
        // As with `docker run --user`, a gid in the request is the only group.
        if spec.gid.is_none() {
            config.groups = groups_of(config.identity);
        }
    }
    check_range(config.identity)
}

/// The daemon's user is root in its containers, and so owns there what it owns on the host.
fn choose_ids_without_root(config: &mut SandboxConfig, spec: &SessionSpec) -> Result<(), Error> {
    match spec.uid.unwrap_or(0) {
        0 => {
            config.identity = Identity { uid: 0, gid: spec.gid.unwrap_or(0), mapped: false };
            config.home = identity::resolve(&Root::Host, None, None, UidMode::Setpriv).1;
        }
        // A session that asks for the daemon's own uid expects to own those files too.
        uid if uid == own_ids().0 => config.identity.mapped = true,
        uid => {
            let refuse = |cause| format!("uid {uid} is unavailable: {cause}; use uid_mode userns");
            users().map_err(|cause| Error::NotSupported(refuse(cause)))?;
            config.home = None;
        }
    }
    Ok(())
}

fn check_range(Identity { uid, gid, mapped }: Identity) -> Result<(), Error> {
    match SubordinateIds::get().filter(|_| !mapped).map(SubordinateIds::counts) {
        Some((uids, gids)) if uid >= uids || gid >= gids => Err(Error::NotSupported(format!(
            "uid {uid} with gid {gid} is unavailable: /etc/subuid gives a container {uids} uids, and \
            /etc/subgid {gids} gids"
        ))),
        _ => Ok(()),
    }
}

fn groups_of(Identity { uid, gid, .. }: Identity) -> Vec<u32> {
    let name = Root::Host.account(uid).and_then(|account| CString::new(account.name).ok());
    let groups = name.and_then(|name| getgrouplist(&name, gid.into()).ok());
    groups.into_iter().flatten().map(|group| group.as_raw()).collect()
}
