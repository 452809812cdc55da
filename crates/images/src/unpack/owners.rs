//! Who owns the unpacked files, which depends on the ids that this daemon's sandboxes have.

use std::io;

use execd_layers::Attributes;
use execd_sys::fs::may_mount;
use execd_sys::process::{SubordinateIds, own_ids};
use execd_sys::user_namespace;

#[derive(Clone, Copy)]
pub enum Owners {
    /// The daemon is root, and keeps the layer's ids. In a user namespace it has only so many uids and gids.
    Kept { counts: (u32, u32) },
    /// The kernel maps them to the daemon's user and its subordinate ids.
    Mapped(&'static SubordinateIds),
    /// Sandboxes have only the daemon's own id, which owns every file.
    Daemon,
}

impl Owners {
    /// It is wrong inside `enter`, where the daemon looks like root.
    pub fn of_this_daemon() -> Self {
        if may_mount() {
            return Self::Kept { counts: user_namespace::id_counts() };
        }
        SubordinateIds::get().map_or(Self::Daemon, Self::Mapped)
    }

    /// Runs `work` where the layer's ids have their own numbers.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> io::Result<T> {
        match self {
            Self::Mapped(ids) => ids.as_container_root(work),
            _ => Ok(work()),
        }
    }

    /// The uid and gid that an image's root user has on disk.
    pub fn root(self) -> (u32, u32) {
        if matches!(self, Self::Kept { .. }) { (0, 0) } else { own_ids() }
    }

    /// The uid and gid to set inside `enter`, if any, and the mode. Root takes the place of an id that
    /// sandboxes lack, and the file then loses the bit that would run it as root.
    pub fn choose(
        self,
        &Attributes { mut mode, mut uid, mut gid, .. }: &Attributes,
    ) -> (Option<(u32, u32)>, u32) {
        let (uids, gids) = match self {
            Self::Kept { counts } => counts,
            Self::Daemon => return (None, mode),
            Self::Mapped(ids) => ids.counts(),
        };
        if uid >= uids {
            uid = 0;
            mode &= !0o4000;
        }
        if gid >= gids {
            gid = 0;
            mode &= !0o2000;
        }
        (Some((uid, gid)), mode)
    }
}
