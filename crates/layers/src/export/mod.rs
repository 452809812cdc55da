//! A layer's changes as a list, an OCI layer or a git patch.

mod changes;
mod filtered_tar;
mod oci_tar;
mod patch;
mod recorded;

pub use self::changes::Change;
