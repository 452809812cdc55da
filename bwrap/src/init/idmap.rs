//! Mounts for `map_owner`. See <https://docs.kernel.org/filesystems/idmappings.html>.
//!
//! Every layer of an overlay is idmapped, the upper one too. So the layers on disk hold the owners that
//! the workspace would, and neither a diff, a commit nor a fork under another uid has any to translate.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_sys::fd::fd_path;
use execd_sys::fs::set_idmap;
use execd_sys::process::{SHARE_MEMORY, start_child};
use execd_sys::{Failure, IoContext};
use nix::sched::CloneFlags;
use rustix::process::{WaitOptions, waitpid};

use super::mounting::{self, clone_tree, detach, open_exact, place_on};
use crate::owner_map::OwnerMap;

/// Before Linux 6.15, an overlay takes only attached mounts. This can never be a workspace.
const STAGING: &str = "/proc/sys";

/// A user namespace that has no process, and serves only to hold an `OwnerMap`.
pub struct IdMap {
    pub owners: OwnerMap,
    namespace: File,
}

impl IdMap {
    /// Call it in the sandbox's own mount namespace, whose `/proc` shows init's children.
    pub fn new(owners: OwnerMap) -> io::Result<Self> {
        let make = || {
            #[allow(unsafe_code)]
            // SAFETY: init has one thread and no signal handler, and the child does nothing.
            let child = unsafe { start_child(SHARE_MEMORY | CloneFlags::CLONE_NEWUSER, &mut || {}) }?;
            // The child has ended, but keeps its namespace until it is reaped.
            let directory = Path::new("/proc").join(child.as_raw_pid().to_string());
            let [uids, gids] = owners.id_maps();
            let namespace = fs::write(directory.join("uid_map"), uids)
                .and_then(|()| fs::write(directory.join("gid_map"), gids))
                .and_then(|()| File::open(directory.join("ns/user")));
            waitpid(Some(child), WaitOptions::empty())?;
            io::Result::Ok(Self { owners, namespace: namespace? })
        };
        make().context("make a user namespace").map_err(unsupported)
    }

    /// Maps the top mount of a detached tree.
    pub fn apply(&self, tree: &OwnedFd) -> io::Result<()> {
        set_idmap(tree, &self.namespace).context("make an idmapped mount").map_err(unsupported)
    }

    /// As `mounting::overlay`. It leaves mounts behind, so call it only in a temporary mount namespace.
    pub fn overlay(&self, lowers: &[OwnedFd], layer: &OwnedFd) -> io::Result<OwnedFd> {
        self.overlay_on(lowers, clone_tree(layer, false)?)
    }

    /// As `mounting::overlay_in_memory`. `memory` itself stays unmapped, for the daemon to read.
    pub fn overlay_in_memory(&self, lowers: &[OwnedFd], memory: OwnedFd) -> io::Result<(OwnedFd, OwnedFd)> {
        execd_layers::init_memory_layer(&fd_path(&memory), &fd_path(&lowers[0]))?;
        place_on(&memory, open_exact(Path::new(STAGING))?)?;
        let layer = clone_tree(&memory, false);
        detach(&memory)?;
        Ok((self.overlay_on(lowers, layer?)?, memory))
    }

    fn overlay_on(&self, lowers: &[OwnedFd], layer: OwnedFd) -> io::Result<OwnedFd> {
        let mapped = |tree: OwnedFd| {
            self.apply(&tree)?;
            place_on(&tree, open_exact(Path::new(STAGING))?).map(|()| tree)
        };
        let lowers = lowers.iter().map(|lower| mapped(clone_tree(lower, false)?));
        let lowers = lowers.collect::<io::Result<Vec<_>>>()?;
        mounting::overlay(&lowers, &mapped(layer)?).map_err(unsupported)
    }
}

/// Gives the errno `EOPNOTSUPP` to an error that comes from what the kernel or a filesystem lacks.
fn unsupported(error: io::Error) -> io::Error {
    if !matches!(Failure::from(&error).errno, Some(libc::EINVAL | libc::EPERM | libc::ENOSYS)) {
        return error;
    }
    let message = format!(
        "{error}; map_owner needs Linux 5.19, or 6.3 for a layer in memory, and filesystems that allow \
         idmapped mounts"
    );
    Failure { message, errno: Some(libc::EOPNOTSUPP) }.into()
}
