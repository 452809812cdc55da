//! What a sandbox shows, hides and limits.

pub mod container;
mod faults;
mod host_kinds;
mod isolation;
mod isolators;
mod limits;
mod overlay_mounts;
