//! Starting, confining, finding and stopping processes.

mod exec;
mod handle;
pub mod host;
mod identity;
pub mod raw;
mod run_processes;
mod seccomp;
pub mod table;
mod tag;
pub mod terminal;

pub use self::exec::{BORROW_MEMORY, Exec, PARKING, locate, start_child};
pub use self::handle::{Exit, Process};
pub use self::identity::{FILE_WORK, Identity, map_own_ids, own_ids};
pub use self::run_processes::RunProcesses;
pub use self::seccomp::Seccomp;
pub use self::tag::Tag;
