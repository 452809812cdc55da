//! Commands on the host.

mod runs;
mod streams;
