//! Runtime init: a control plane binds a daemon that is already running to a sandbox's id, token and variables.
//!
//! This module checks a call and holds its result. `workload` carries it out.

mod binding;
mod readiness;
mod request;
pub mod revocation;

pub use self::binding::Binding;
pub use self::readiness::Readiness;
pub use self::request::Init;
