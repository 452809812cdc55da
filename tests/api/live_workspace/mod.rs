//! A workspace that changes under its sessions.

mod conflicts;
mod git;
mod lost;
mod model;
mod modes;
mod refresh;
mod symlinks;
