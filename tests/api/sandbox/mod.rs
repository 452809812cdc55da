//! What a sandbox shows, hides and limits.

mod faults;
mod host_kinds;
mod isolation;
mod isolators;
mod limits;
