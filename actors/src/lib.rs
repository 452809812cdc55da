//! The daemon's supervised actors, and the handles through which routes reach them.
//!
//! ```text
//! root ─┬─ pool      keeps sandboxes warm
//!       ├─ gc        ends idle sessions and expires retained ones
//!       ├─ quota     ends sessions whose layers outgrow their cap
//!       ├─ expiry    forgets finished commands
//!       ├─ command   one for each running command
//!       ├─ shell     one for each shell session
//!       ├─ terminal  one for each `/pty` terminal; admits its holder and viewers
//!       ├─ context   one for each Jupyter kernel; admits one cell at a time
//!       └─ session   one for each sandbox; admits runs, diffs, commits and checkpoints
//! ```
//!
//! `gc` and `expiry` are `Periodic` actors. The last five kinds are found by id in a `Registry`.

mod ask;
mod background_drop;
mod code;
mod command;
mod error;
mod hooks;
pub mod host_writes;
mod images;
mod lifecycle;
mod manager;
pub mod metrics;
mod periodic;
mod pool;
mod registry;
mod scope;
mod session;
mod spawn_on_drop;
pub mod spec;
mod store;
mod supervised;
mod supervisor;
pub mod terminal;

pub use self::code::{Context, Interpreter};
pub use self::command::{
    Command, CommandRequest, Commands, FollowError, Invocation, Offsets, OutputReader, ShellRun,
};
pub use self::error::Error;
pub use self::hooks::{Hooks, HostHooks};
pub use self::images::{Archive, Images, Transfer};
pub use self::lifecycle::{Load, ManagedSandbox, Sandboxes};
pub use self::manager::{OneShot, Sessions};
pub use self::pool::Checkpoint;
pub use self::scope::Scope;
pub use self::session::{CommitRequest, DiffFormat, Run, RunRequest, Session, Status, WatchEvent};
pub use self::spec::limits;
pub use self::supervisor::Supervisor;
