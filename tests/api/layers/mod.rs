//! Diff and commit.

mod commit;
mod commit_faults;
mod diff;
mod filesystems;
mod filters;
mod model;

pub use self::commit::layer_bytes;
pub use self::commit_faults::look;
