//! A client of a Jupyter server and its kernels.

mod cell;
mod channel;
mod directory;
mod kernel;
mod message;
mod server;
mod socket;

pub use self::cell::{Cell, Progress};
pub use self::kernel::{ContextSpec, KernelConnection};
pub use self::server::{Jupyter, Kernel};
