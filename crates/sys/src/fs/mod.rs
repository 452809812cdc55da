//! Files, directories and mounts.

mod mount;
pub mod removals;
mod view;

pub use self::mount::{may_mount, set_mount_flags};
pub use self::view::{HasView, View};
