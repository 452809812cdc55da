//! File and process primitives. With a sandbox's init, this is the only `unsafe` code.

pub mod accounts;
pub mod environment;
mod error;
pub mod expand;
pub mod failpoint;
pub mod fd;
pub mod frames;
pub mod fs;
pub mod netlink;
pub mod process;
pub mod socket;
pub mod text;
pub mod user_namespace;

pub use self::error::{Failure, IoContext, before_any_change, is_out_of_fds, mounts_unchanged};
