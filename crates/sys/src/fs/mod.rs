//! Files, directories and mounts.

mod copy;
pub mod lookup;
mod meta;
mod mount;
mod project;
pub mod removals;
mod time;
mod view;
mod walk;
pub mod xattr;

pub use self::copy::{copy_file, for_each_extent};
pub use self::meta::{Meta, stat};
pub use self::mount::{may_mount, set_idmap, set_mount_flags};
pub use self::project::inherited_project;
pub use self::time::{Time, Times, set_times};
pub use self::view::{HasView, View};
pub use self::walk::{Found, Order, TreeAccess, dir_entries, remove, walk, walk_path};
