//! Runs code on long-lived bash and sh shells.
//!
//! - `lease` lends a session's shell to a task, and `run` runs code on it, with its timeout and its stop.
//! - `shell` talks to one shell process, `driver` generates the code for that, and `spool` holds its files.
//! - `output` reads a run's pipes, and `log` keeps what was read.
//! - `saved_state` holds a shell's state, `adopt` fits it to a fork, and `portable` takes it apart for a snapshot.
//! - `env` gives host processes their environment.

mod adopt;
mod blocking;
mod driver;
pub mod env;
mod executor;
mod lease;
pub mod log;
mod output;
mod plain_code;
mod portable;
mod run;
mod saved_state;
mod script;
mod shell;
mod spool;
mod statement;

pub use self::executor::{HostSpool, ShellExecutor, ShellGroup};
pub use self::lease::{LeaseEnd, LeaseId, MainShell, ReturnedShell, ShellLease};
pub use self::output::{Ending, Outcome, Output, OutputEvent, StopReason};
pub use self::portable::PortableState;
pub use self::run::{RunHooks, StopSignal};
pub use self::saved_state::{SavedState, StartEnv};
pub use self::script::Script;
pub use self::shell::{Launcher, Shell};
pub use self::spool::PLACEHOLDER;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is at fault.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
