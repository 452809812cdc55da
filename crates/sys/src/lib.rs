//! File and process primitives. With a sandbox's init, this is the only `unsafe` code.

mod error;
pub mod failpoint;
pub mod fd;
pub mod frames;
pub mod fs;
pub mod process;

pub use self::error::{Context, Failure, before_any_change, is_out_of_descriptors, mounts_unchanged};
