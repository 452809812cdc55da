//! Workloads and failures that test a sandbox's init.

mod link;
mod pool;
mod processes;
mod resources;
