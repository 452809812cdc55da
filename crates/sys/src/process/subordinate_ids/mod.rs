//! The ids that `/etc/subuid` and `/etc/subgid` lend to a daemon without root.
//!
//! Its containers run in a user namespace in which root is the daemon's user, and the other users have
//! those ids. Their files then shut the daemon out, so it works on them from inside such a namespace.

mod namespace;
mod ranges;
mod visit;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::OnceLock;

use nix::unistd::User;

use self::ranges::IdMap;
pub use self::visit::die_with_daemon;
use super::own_ids;

static FOUND: OnceLock<Result<SubordinateIds, String>> = OnceLock::new();

pub struct SubordinateIds {
    uids: IdMap,
    gids: IdMap,
    /// Its ids are those that a container sees.
    container_namespace: OwnedFd,
    /// The same ids, under the numbers that they have on the host.
    host_namespace: OwnedFd,
}

impl SubordinateIds {
    /// The ids, or why there are none. The first call blocks, while it runs `newuidmap` and `newgidmap`.
    pub fn find() -> Result<&'static Self, &'static str> {
        FOUND.get_or_init(|| Self::map().map_err(|error| error.to_string())).as_ref().map_err(String::as_str)
    }

    /// What `find` has found, if it has been called.
    pub fn get() -> Option<&'static Self> {
        FOUND.get()?.as_ref().ok()
    }

    fn map() -> io::Result<Self> {
        if crate::fs::may_mount() {
            return Err(io::Error::other("the daemon is root"));
        }
        let (uid, gid) = own_ids();
        // Both files list users, not groups.
        let name = User::from_uid(uid.into()).ok().flatten().map(|account| account.name);
        let uids = IdMap::read("/etc/subuid", uid, name.as_deref(), uid)?;
        let gids = IdMap::read("/etc/subgid", uid, name.as_deref(), gid)?;
        Ok(Self {
            container_namespace: namespace::create(&uids.lines(), &gids.lines())?,
            host_namespace: namespace::create(&uids.unchanged_lines(), &gids.unchanged_lines())?,
            uids,
            gids,
        })
    }

    /// How many uids and gids a container has, counting from 0.
    pub fn counts(&self) -> (u32, u32) {
        (self.uids.count(), self.gids.count())
    }

    /// The uid and gid that a container sees for these of the host. It sees the rest as 65534.
    pub fn in_container(&self, uid: u32, gid: u32) -> (Option<u32>, Option<u32>) {
        (self.uids.inside(uid), self.gids.inside(gid))
    }

    /// Has `command` start as root of the containers' namespace.
    pub fn start_as_container_root(&'static self, command: &mut Command) {
        namespace::enter_before_exec(command, self.container_namespace.as_fd());
    }

    /// Runs `work` as root of the containers' namespace: it sees and sets their ids, and has every
    /// capability over the files with those ids. The calling thread blocks meanwhile.
    ///
    /// `work` must start no thread that outlives it, which rules out tokio's `spawn_blocking`. Calls do
    /// not nest: an inner one stays in the outer one's namespace.
    pub fn as_container_root<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        visit::run(self.container_namespace.as_fd(), work)
    }

    /// As `as_container_root`, but the ids keep the host's numbers. Without subordinate ids, it
    /// only calls `work`.
    pub fn with_access<T, E: From<io::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        match Self::get() {
            Some(ids) => visit::run(ids.host_namespace.as_fd(), work)?,
            None => work(),
        }
    }
}
