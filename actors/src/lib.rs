//! The daemon's supervised actors, and the handles through which routes reach them.
//!
//! ```text
//! root ─┬─ pool      keeps sandboxes warm
//!       ├─ gc        ends idle sessions and expires retained ones
//!       ├─ quota     ends sessions whose layers outgrow their cap
//!       ├─ expiry    forgets finished commands
//!       ├─ command   one for each command running on the host
//!       ├─ shell     one for each shell session on the host
//!       ├─ terminal  one for each `/pty` terminal; seats its holder and viewers
//!       ├─ context   one for each Jupyter kernel; admits one cell at a time
//!       └─ session   one for each sandbox; admits runs, diffs, commits and checkpoints
//! ```

mod blocking;
pub mod budget;
mod code;
mod disk;
mod disk_reserve;
mod error;
mod factory;
mod gc;
mod host;
pub mod host_writes;
mod identity;
mod limits;
mod live;
mod log;
mod meter;
pub mod metrics;
mod persist;
mod pool;
mod probe;
mod provision;
mod quota;
mod registry;
mod removals;
mod session;
mod sessions;
mod shell;
mod spec;
mod store;
mod supervisor;
pub mod terminal;
pub mod tripwire;
mod workspace_locks;

pub use code::{Bundle, CodeEvent, Context, Execution, Interpreter};
pub use error::Error;
pub use host::{Command, CommandRequest, Commands, FollowError, Follower, Invocation, Offsets};
pub use host::{ShellRun, ShellSession};
pub use limits::limits;
pub use live::LiveSettings;
pub use log::Log;
pub use probe::{Capabilities, Support};
pub use session::{Admission, Checkpoint, CommitRequest, Diff, DiffFormat, Run, RunRequest};
pub use session::{Session, Status, Summary, Watch, WatchEvent};
pub use sessions::{LayerBytes, Sessions};
pub use shell::{Ending, Outcome, Output, OutputEvent, Script, StopReason};
pub use spec::{BindSpec, EnvSpec, MountSpec, SessionSpec};
pub use supervisor::Supervisor;
