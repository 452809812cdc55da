//! The long-lived shell.

mod in_host_session;
mod in_isolated_session;
mod interference;
mod on_every_route;
