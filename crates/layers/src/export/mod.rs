//! A layer's changes as a list, an OCI layer or a git patch.

mod changes;
mod filtered_tar;
mod oci_tar;
mod patch;
mod recorded;
mod stack_tar;

pub use self::changes::Change;
pub use self::stack_tar::{Placement, write_stack};
