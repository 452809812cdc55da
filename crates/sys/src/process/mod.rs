//! Starting, confining, finding and stopping processes.

mod exec;
mod executor;
mod handle;
mod hang_up;
pub mod host;
mod identity;
mod oom;
pub mod privileges;
pub mod raw;
mod run_processes;
mod seccomp;
mod spec;
mod stop;
mod subcommand;
mod subordinate_ids;
pub mod table;
mod tag;
pub mod terminal;

pub use self::exec::{Exec, FIRST_PRIVATE_FD, FailurePipe, SHARE_MEMORY, start_child};
pub use self::executor::{BoxFuture, Executor, SpawnError};
pub use self::handle::{Exit, Process};
pub use self::host::HostExecutor;
pub use self::identity::{FILE_CAPABILITIES, Identity, map_own_ids, own_ids};
pub use self::oom::WorkloadScore;
pub use self::seccomp::Seccomp;
pub use self::spec::{Credentials, Environment, ProcessSpec, find_on_path};
pub use self::stop::{Spawned, Stop, StopScope, signal_group};
pub use self::subcommand::subcommand;
pub use self::subordinate_ids::{SubordinateIds, die_with_daemon};
pub use self::tag::Tag;
