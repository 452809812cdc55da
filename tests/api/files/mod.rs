//! The file API. Every path lies in the test's own directory or in a sandbox's private ones.

mod budgets;
pub mod client;
mod faults;
mod identity;
mod model;
mod operations;
mod sessions;
mod transfers;
