//! What a sandbox is made of.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use execd_layers::Layers;
use execd_sys::process::Identity;
use serde::{Deserialize, Serialize};

use crate::cgroup::Limits;
use crate::owner_map::OwnerMap;
use crate::root::Root;

pub const HOST_NAME: &str = "sandbox";
/// Where a sandbox finds the files that the daemon hands to its shells.
pub const RUNTIME_DIR: &str = "/run/execd";

/// The settings that cannot change once a sandbox has started. Mounts come later, in a [`MountPlan`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxConfig {
    pub root: Root,
    pub share_net: bool,
    /// The name server that takes the place of the host's.
    pub name_server: Option<Ipv4Addr>,
    pub share_tmp: bool,
    /// Whether the workload has the privileges of a default Docker container. Only the isolator of
    /// `Native::for_containers` can start such a sandbox.
    pub container: bool,
    pub identity: Identity,
    /// The workload's supplementary groups. They apply only if `container` is set.
    pub groups: Vec<u32>,
    /// The home directory, as a path in `root`. On the host's root it gets a discardable overlay.
    pub home: Option<PathBuf>,
    /// Size of each private scratch directory; 0 leaves it to the kernel. Under a memory limit it is
    /// at most half of that, and the directories share it if they could hold more together.
    pub scratch_bytes: u64,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadWrite,
    ReadOnly,
    CopyOnWrite,
    /// Copy-on-write over stored layers. The host's directory at that path plays no part.
    Stored,
}

impl Access {
    pub fn is_overlay(self) -> bool {
        matches!(self, Self::CopyOnWrite | Self::Stored)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSource {
    Bind {
        writable: bool,
    },
    /// An overlay does not show what is mounted inside its lower directory, so `nested` lists
    /// those mount points, to be shown read-only.
    Overlay {
        layers: Layers,
        nested: Vec<PathBuf>,
    },
}

/// One host path made visible in a sandbox. Both paths are free of symlinks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub host_path: PathBuf,
    pub target: PathBuf,
    pub source: MountSource,
    pub owner_map: Option<OwnerMap>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewDirectory {
    pub path: PathBuf,
    /// Whether it belongs to the workload's user, and not to root.
    pub is_owned: bool,
}

/// The mounts that a running sandbox gets when a session claims it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountPlan {
    /// In any order; shallow targets are mounted first.
    pub mounts: Vec<Mount>,
    /// Mounts that the request did not name. They have no index, and one that cannot be made is left out.
    pub implied: Vec<Mount>,
    /// Paths to cover with an empty directory or file. A mount may lie inside one.
    pub masks: Vec<PathBuf>,
    /// Symlinks, as link and target, to recreate where a private directory hides them.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Directories to make in an image that lacks them.
    pub directories: Vec<NewDirectory>,
}
