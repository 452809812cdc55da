//! Black-box tests: each starts the real binary and talks to it over loopback.

mod support;

mod metrics;
mod proxy;
mod shell;
mod terminal_clients;
mod terminal_in_session;
mod terminals;
