//! Everything that isolates: sandboxes, the init inside them, and their copy-on-write layers.
//!
//! An [`Isolator`] starts a sandbox whose PID 1 is [`init`]. The daemon holds it as a [`Sandbox`]
//! and asks it to attach mounts, start processes and stop them. What a session writes lands in a
//! [`layer::Layer`], which can be exported or committed.

pub mod audit;
mod cgroup;
mod error;
mod exec;
mod host;
pub mod init;
mod isolator;
pub mod launch;
pub mod layer;
mod link;
mod mount_table;
mod peers;
mod protocol;
mod sandbox;
mod seccomp;
mod spec;
mod sys;
pub mod terminal;

pub use cgroup::{Cgroups, Controller, Group, Limits, Usage};
pub use error::{Context, errno, is_out_of_descriptors, mounts_unchanged};
pub use host::{Bind, Host, Layout, PathError, Policy, Workspace};
pub use isolator::{Bubblewrap, Isolator, Launch, Native};
pub use peers::Peers;
pub use protocol::{Exit, Program};
pub use sandbox::{Process, Sandbox, Spool, View};
pub use seccomp::Seccomp;
pub use spec::{Access, Attachment, Base, Identity, Layers, Mount, RUNTIME_DIR, Source, Tag, Upper};
pub use sys::{descriptor_path, may_mount, raise_descriptor_limit, release_startup_pages};
