//! The Jupyter and SQL clients.

mod event;
mod jupyter;
mod sql;

pub use self::event::{Bundle, CodeEvent, Execution, Fault, Reporter};
pub use self::jupyter::{Cell, ContextSpec, Jupyter, Kernel, KernelConnection, Progress};
pub use self::sql::Database;
