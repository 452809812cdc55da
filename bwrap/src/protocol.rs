//! The messages between the daemon and a sandbox's init.

use std::os::fd::RawFd;
use std::path::PathBuf;

use execd_sys::Failure;
use execd_sys::process::terminal::JobControl;
use execd_sys::process::{Exit, ProcessSpec, Seccomp, StopScope};
use execd_sys::socket::SocketKind;
use serde::{Deserialize, Serialize};

use crate::config::{Mount, MountPlan, SandboxConfig};
use crate::init::etc::AccountNames;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Always first. Carries the files through which a process joins the sandbox's cgroups, those of its
    /// freezer, and the cgroups' locked directories. The reply is `Prepared`, with init's pidfd, the two spool directories and
    /// a private network's namespace.
    Prepare(Setup),
    /// The reply is `Mounted`.
    Attach(MountPlan),
    /// Mounts an overlay whose layer is on disk, and attaches it nowhere. The reply is `Done`, with the mount.
    MountDetached(Mount),
    /// Replaces the mounts at these indices of the `MountPlan`, all or none. It may carry the result of
    /// `MountDetached` for each. The reply is `Mounted`, or `Failed` if nothing has changed.
    Swap {
        mounts: Vec<(usize, Mount)>,
        /// Whether every process ends first.
        kill: bool,
        /// If this idle shell is the only process, it is stopped first and killed after the reply.
        shell: Option<i32>,
    },
    /// Replaces an overlay whose layer must never be written again, unless a file on it is open
    /// for writing. `old` says how to put it back. The reply is `Mounted`.
    RotateUpper {
        index: usize,
        new: Mount,
        old: Mount,
    },
    /// Asks for the fds of `Mounted` again.
    Describe,
    /// Makes the overlays forget what they cached of their lower directories.
    Refresh,
    /// Starts a process as the workload. Carries its fds, which get these numbers. The reply is `Pid`,
    /// after which `Exited` follows under the same id, or `BadDirectory`.
    Spawn(ProcessSpec, Vec<RawFd>),
    /// Ends `leader` and the other processes in `scope`. The reply comes when they are gone.
    Stop {
        leader: i32,
        scope: StopScope,
    },
    /// Ends every process, and reports none of their exits. Init replies when they are gone, and then exits.
    Exit,
    /// Sends SIGKILL to this process group.
    KillGroup(i32),
    /// Acts on the jobs under this process, which `Spawn` started.
    ControlJobs(i32, JobControl),
    /// Makes a socket in the sandbox's network namespace. The reply is `Done`, with the socket.
    OpenSocket(SocketKind),
    Pause,
    Resume,
    /// The reply is `Count`, of every process but init.
    ProcessCount {
        besides: Option<i32>,
    },
    /// The reply is `Names`, of the processes that use these mounts. `shell` does not count for
    /// having its cwd or root on one.
    MountUsers {
        mounts: Vec<usize>,
        shell: Option<i32>,
    },
    /// As `Pause` and `MountUsers`, but does neither if `shell` is the only process.
    PauseAndListUsers {
        mounts: Vec<usize>,
        shell: Option<i32>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub config: SandboxConfig,
    /// The host's mount points in the home directory.
    pub in_home: Vec<PathBuf>,
    /// The directories of the sandbox's cgroups.
    pub cgroups: Vec<PathBuf>,
    /// If set, layers that belong in memory go into this directory of the host.
    pub discarded_layers: Option<PathBuf>,
    pub account_names: AccountNames,
    pub seccomp: Seccomp,
    pub fd_limit: Option<u64>,
    pub has_freezer: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Prepared {
        home: PathBuf,
        /// Init keeps the two spool directories at these numbers.
        spools: [RawFd; 2],
    },
    /// Carries the root directory, each mount, and the tmpfs of each of those `in_memory`.
    /// After a swap or a rotation it carries none if init could not open them.
    Mounted {
        in_memory: Vec<usize>,
        changed: bool,
        /// Init keeps those fds at these numbers, until the next request that may change the mounts.
        numbers: Vec<RawFd>,
    },
    Pid(i32),
    /// The errno with which a process failed to enter its directory.
    BadDirectory(i32),
    Count(usize),
    Names(Vec<String>),
    Exited(Exit),
    Failed(Failure),
    /// Why init is about to exit. It answers no request.
    Fatal(Failure),
}
