//! The bash and sh driver, the output of runs and its logs, and the environment of host processes.

mod blocking;
mod effects;
pub mod env;
mod executor;
pub mod log;
mod output;
mod script;
mod shell;
mod snapshot;
mod spool;

pub use self::executor::HostExecutor;
pub use self::output::{Ending, Outcome, Output, OutputEvent, StopReason};
pub use self::script::Script;
pub use self::shell::{Launcher, Shell, find_program};
pub use self::snapshot::Snapshot;
pub use self::spool::PLACEHOLDER;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is at fault.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
