//! Who may have the container profile, and as which user.

use std::ffi::CString;

use execd_bwrap::{Root, SandboxConfig};
use execd_conf::Settings;
use execd_sys::fs::may_mount;
use execd_sys::process::Identity;
use nix::unistd::getgrouplist;

use crate::error::Error;
use crate::spec::SessionSpec;

/// Gives `config` the container profile. This may block on the user database.
pub fn configure(config: &mut SandboxConfig, spec: &SessionSpec, settings: &Settings) -> Result<(), Error> {
    config.container = true;
    if config.root != Root::Host {
        return Ok(());
    }
    if !settings.allow_container_profile {
        let cause = "on the host's root, the container profile needs the setting allow_container_profile";
        return Err(Error::NotSupported(cause.into()));
    }
    let identity = &mut config.identity;
    if !may_mount() && !identity.mapped && spec.uid.is_none() {
        // The daemon's user is root in its containers, and so owns there what it owns on the host.
        *identity = Identity { uid: 0, gid: spec.gid.unwrap_or(0), mapped: false };
    }
    // As with `docker run --user`, a gid in the request is the only group.
    if spec.gid.is_none() {
        config.groups = groups_of(config.identity);
    }
    Ok(())
}

fn groups_of(Identity { uid, gid, .. }: Identity) -> Vec<u32> {
    let name = Root::Host.account(uid).and_then(|account| CString::new(account.name).ok());
    let groups = name.and_then(|name| getgrouplist(&name, gid.into()).ok());
    groups.into_iter().flatten().map(|group| group.as_raw()).collect()
}
