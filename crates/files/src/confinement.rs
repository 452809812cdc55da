//! Which part of a sandbox's filesystem its session's requests may reach.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_sys::fs::{View, stat};
use execd_sys::process::{Environment, FILE_CAPABILITIES, Identity, SubordinateIds};
use rustix::fs::{OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs};
use rustix::process::{Gid, getegid, geteuid, getgroups};
use rustix::thread::CapabilitySet;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::accounts::Mapping;
use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::lost::LostArea;
use crate::node::{Node, open_resolving};

/// A session's sandbox, for the length of one request.
pub struct Sandboxed {
    pub view: Arc<View>,
    pub areas: Vec<Area>,
    pub private_tmp: bool,
    /// Whether names of users and groups come from its own `/etc`, and not from the host.
    pub has_own_accounts: bool,
    /// Where relative paths start.
    pub workspace: PathBuf,
    /// With these, `~` and `$NAME` in a path are expanded.
    pub variables: Option<Environment>,
    pub identity: Identity,
    pub groups: Vec<u32>,
    /// Set if the session's ids are those of this user namespace.
    pub subordinate_ids: Option<&'static SubordinateIds>,
    /// Lists the workspaces that have been removed or replaced. It blocks, and needs the daemon's own rights.
    pub find_lost: Box<dyn Fn() -> Vec<LostArea> + Send>,
    /// A delete, a reset or a rollback of the session cancels it.
    pub cancel: CancellationToken,
    /// Dropping it tells the session that the request is over. It comes last, to be dropped after the fds.
    pub finished: DropGuard,
}

/// A workspace or a bind.
pub struct Area {
    /// The index of its fd in `View::mounts`.
    pub index: usize,
    pub path: PathBuf,
    pub quota: Option<Box<dyn Quota>>,
}

/// Where the bytes of a write wait until it is complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TempLocation {
    /// In the area, under a name.
    Named,
    /// On the area's filesystem, in no directory.
    Unnamed,
    /// In the daemon's temporary directory.
    Elsewhere,
}

pub trait Quota: Send {
    fn allowance(&self, location: TempLocation) -> Box<dyn Allowance>;
}

/// The quota that one write has reserved. Drop it when the write has finished or failed.
pub trait Allowance {
    /// Call it before writing `bytes` more. It fails if they would exceed the quota.
    fn spend(&mut self, bytes: u64) -> Result<()>;
}

impl Sandboxed {
    /// Set if the session's ids exist only in a user namespace.
    pub(crate) fn mapping(&self) -> Option<Mapping> {
        let Identity { uid, gid, mapped } = self.identity;
        mapped.then(|| Mapping { inside: (uid, gid), outside: (geteuid().as_raw(), getegid().as_raw()) })
    }

    /// The rights of the session's processes, as the host sees them.
    pub(crate) fn credentials(&self) -> Result<Credentials> {
        let Identity { uid, gid, mapped } = self.identity;
        let (uid, gid) = self.mapping().map_or((uid, gid), |mapping| mapping.outside);
        // Capabilities in a user namespace cover fewer files than the same ones would on this thread.
        let is_root = uid == 0 && !mapped;
        Ok(Credentials {
            uid,
            gid,
            groups: self.groups.iter().filter(|_| !mapped).copied().map(Gid::from_raw_unchecked).collect(),
            tolerated_groups: if uid == geteuid().as_raw() { getgroups()? } else { Vec::new() },
            capabilities: if is_root { FILE_CAPABILITIES } else { CapabilitySet::empty() },
        })
    }
}

pub(crate) struct Confinement {
    /// The kernel's id of each area's mount.
    mounts: Vec<u64>,
    tmp_mount: Option<u64>,
    root_mount: u64,
    pub sandbox: Sandboxed,
}

impl Confinement {
    pub fn new(sandbox: Sandboxed) -> Result<Self> {
        let view = &sandbox.view;
        let mount_of = |area: &Area| Ok(stat(&view.mounts[area.index], c"")?.mount_id);
        Ok(Self {
            mounts: sandbox.areas.iter().map(mount_of).collect::<Result<_>>()?,
            tmp_mount: sandbox
                .private_tmp
                .then(|| stat(&view.root, c"tmp"))
                .transpose()?
                .map(|tmp| tmp.mount_id),
            root_mount: stat(&view.root, c"")?.mount_id,
            sandbox,
        })
    }

    /// Resolves `path` as the session would. The result may lie anywhere in the sandbox.
    pub fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<Node> {
        open_resolving(
            &self.sandbox.view.root,
            path,
            flags,
            ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        )
    }

    /// When a sandbox ends, all its mounts are detached at once, and what a mask hid shows again. So
    /// a lookup is valid only if `/proc` is still mounted after it.
    pub fn ensure_alive(&self) -> Result<()> {
        let is_whole =
            stat(&self.sandbox.view.root, c"proc").is_ok_and(|proc| proc.mount_id != self.root_mount);
        if is_whole && !self.sandbox.cancel.is_cancelled() { Ok(()) } else { Err(Error::Ended) }
    }

    /// The mount of the area, or of the private `/tmp`, that holds `node`, which is `directory` or
    /// lies in it. An area includes what is mounted inside it.
    pub fn area_of(&self, directory: &Node, node: &Node) -> Result<Option<u64>> {
        if self.mounts.contains(&node.mount_id()) || self.tmp_mount == Some(node.mount_id()) {
            return Ok(Some(node.mount_id()));
        }
        // Procfs would give the request the daemon's rights over the sandbox's init.
        if fstatfs(node)?.f_type == PROC_SUPER_MAGIC {
            return Ok(None);
        }
        let mut here = directory.try_clone()?;
        while !self.mounts.contains(&here.mount_id()) {
            let parent = Node::open(&here, "..", OFlags::PATH)?;
            if parent.meta.is_same_file(&here.meta) && parent.mount_id() == here.mount_id() {
                return Ok(None);
            }
            here = parent;
        }
        Ok(Some(here.mount_id()))
    }

    pub fn names_an_area(&self, path: &Path) -> bool {
        self.sandbox.areas.iter().any(|area| path.starts_with(&area.path))
    }

    pub fn allowance(&self, node: &Node, location: TempLocation) -> Option<Box<dyn Allowance>> {
        let index = self.mounts.iter().position(|mount| *mount == node.mount_id())?;
        Some(self.sandbox.areas[index].quota.as_ref()?.allowance(location))
    }
}
