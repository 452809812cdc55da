//! The mounts that every sandbox has, beyond those of the template.

use std::fs::Permissions;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::set_mount_flags;
use execd_sys::process::Identity;

use super::attach::Mounts;
use super::etc::Account;
use super::mounting::{bind, clone_tree, new_filesystem, place, set_read_only, tmpfs};
use super::scratch::Scratch;
use super::{container, etc};
use crate::config::{RUNTIME_DIR, SandboxConfig};
use crate::protocol::Setup;
use crate::root::Root;

/// Room for the shell-state snapshots that are being written.
const OUTBOUND_BYTES: u64 = 64 << 20;
/// All containers of a host draw on one pool of pseudo-terminals, by default of 3,072.
const MAX_PTYS: &str = "256";

pub struct Fixtures {
    pub home: PathBuf,
    pub inbound: OwnedFd,
    pub outbound: OwnedFd,
}

pub fn inbound_path() -> PathBuf {
    Path::new(RUNTIME_DIR).join("in")
}

pub fn outbound_path() -> PathBuf {
    Path::new(RUNTIME_DIR).join("out")
}

/// The new pid namespace's own, still writable.
pub fn mount_proc() -> io::Result<OwnedFd> {
    let proc = new_filesystem("proc", &[]).context("mount a new /proc")?;
    set_mount_flags(&proc, libc::MOUNT_ATTR_NOEXEC, 0, false)?;
    place(&proc, Path::new("/proc")).map(|()| proc)
}

/// A later mount covers an earlier one, so their order is fixed. Workspaces, binds and masks come
/// after all of these. `owner` is the uid and gid that the workload's files have in init's view.
pub fn install(mounts: &mut Mounts, setup: &Setup, owner: (u32, u32)) -> io::Result<Fixtures> {
    let config = &setup.config;
    let Identity { uid, gid, .. } = config.identity;
    let account = |home: &Path| Account { uid, gid, home: home.into(), names: setup.account_names.clone() };
    let image_home = (config.root == Root::Image).then(|| config.home.clone().unwrap_or_else(|| "/".into()));
    if let Some(home) = &image_home {
        let files = etc::mounts(etc::network_files(config), true).context("make the files of /etc")?;
        mounts.leave_host(files, owner, account(home)).context("leave the host's files")?;
    }
    let mut scratch = Scratch::new(config)?;
    if image_home.is_none() {
        cover_shared_directories(mounts, config, &mut scratch)?;
    }
    place(&scratch.directory(0o1777)?, Path::new("/dev/shm")).context("mount /dev/shm")?;

    // The daemon keeps a writable handle on what the workload sees read-only.
    let shown = tmpfs("755", 0)?;
    place(&shown, &inbound_path())?;
    let inbound = clone_tree(&shown, false)?;
    set_read_only(&shown, false)?;
    let outbound = tmpfs("777", OUTBOUND_BYTES)?;
    place(&outbound, &outbound_path())?;
    if config.container {
        [&inbound, &outbound].into_iter().try_for_each(|spool| container::reserve_for(spool, owner.0))?;
    }

    let home = match (image_home, &config.home) {
        (Some(home), _) => home,
        (None, Some(home))
            if mounts.overlay_home(home, setup.in_home.clone(), scratch.directory(0o700)?).is_ok() =>
        {
            home.clone()
        }
        _ => empty_home(&scratch.directory(0o700)?, owner).context("make a home directory")?,
    };
    scratch.finish()?;
    if config.root == Root::Host {
        etc::supply(config)?;
        mounts.supply_account(account(&home))?;
    }

    let options = [("ptmxmode", "666"), ("mode", "620"), ("max", MAX_PTYS)];
    let terminals = new_filesystem("devpts", &options).context("mount /dev/pts")?;
    set_mount_flags(&terminals, libc::MOUNT_ATTR_NOEXEC, libc::MOUNT_ATTR_NODEV, false)?;
    place(&terminals, Path::new("/dev/pts")).context("mount /dev/pts")?;
    Ok(Fixtures { home, inbound, outbound })
}

/// Gives a sandbox on the host's root its `/tmp`, `/run` and `/var/tmp`. An image has its own.
fn cover_shared_directories(
    mounts: &Mounts,
    config: &SandboxConfig,
    scratch: &mut Scratch,
) -> io::Result<()> {
    let resolver = hidden_resolver().map(|(file, at)| bind(&file, false, false).map(|tree| (tree, at)));
    let tmp = match config.share_tmp {
        true => mounts.on_host(|| bind(&fs::canonicalize("/tmp")?, true, true)),
        false => scratch.directory(0o1777),
    };
    place(&tmp?, &fs::canonicalize("/tmp")?).context("mount /tmp")?;
    place(&scratch.directory(0o755)?, Path::new("/run")).context("mount /run")?;
    // `/var/lock` leads here.
    fs::create_dir("/run/lock")?;
    fs::set_permissions("/run/lock", Permissions::from_mode(0o1777))?;
    if let Some((tree, at)) = resolver.transpose().context("keep /etc/resolv.conf")? {
        place(&tree, &at).context("keep /etc/resolv.conf")?;
    }
    if fs::canonicalize("/var/tmp").is_ok_and(|real| real == Path::new("/var/tmp")) {
        place(&scratch.directory(0o1777)?, Path::new("/var/tmp")).context("mount /var/tmp")?;
    }
    Ok(())
}

/// The file behind `/etc/resolv.conf` and the place to show it, if the link leads into `/run`.
fn hidden_resolver() -> Option<(PathBuf, PathBuf)> {
    let first_hop = Path::new("/etc").join(fs::read_link("/etc/resolv.conf").ok()?);
    let file = fs::canonicalize("/etc/resolv.conf").ok()?;
    let plain_hop =
        first_hop.strip_prefix("/etc/..").map_or(first_hop.clone(), |rest| Path::new("/").join(rest));
    let in_run =
        plain_hop.strip_prefix("/var/run").map_or(plain_hop.clone(), |rest| Path::new("/run").join(rest));
    let place = [in_run, file.clone()].into_iter().find(|path| path.starts_with("/run"))?;
    Some((file, place))
}

fn empty_home(home: &OwnedFd, (uid, gid): (u32, u32)) -> io::Result<PathBuf> {
    let path = Path::new(RUNTIME_DIR).join("home");
    std::os::unix::fs::chown(fd_path(home), Some(uid), Some(gid))?;
    place(home, &path)?;
    Ok(path)
}
