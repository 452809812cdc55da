//! The sandbox. An [`Isolator`] starts one, whose PID 1 is the code in `init`. The daemon holds it as a
//! [`Sandbox`], and asks it to attach mounts, start processes and stop them.

mod backend;
mod cgroup;
mod config;
mod engine_mounts;
mod fd_cache;
mod fork_server;
mod init;
mod init_handle;
mod layout;
mod mount_points;
mod mount_table;
mod owner_map;
mod peers;
mod protocol;
mod root;
mod rpc;
mod sandbox;
mod subcommand;
mod usage;

pub use self::backend::{Bubblewrap, Isolator, Native};
pub use self::cgroup::{Cgroups, Controller, Group, Limits, Usage, container, restore_cgroup};
pub use self::config::{Access, HOST_NAME, Mount, MountPlan, NewDirectory, SandboxConfig};
pub use self::fd_cache::Cached;
pub use self::fork_server::{embed_small_program, has_small_program};
pub use self::layout::{
    Bind, Host, HostView, Layout, PathError, Policy, Workspace, git_directory_of, is_path_conflict,
    usable_cache,
};
pub use self::mount_points::MountPoints;
pub use self::peers::Peers;
#[doc(hidden)]
pub use self::protocol::{Reply, Request};
pub use self::root::Root;
pub use self::sandbox::{Exiting, Sandbox, Spool, close_in_background, unexpected};
pub use self::subcommand::{run_as_small_program, run_if_asked};
