//! Black-box tests: each starts the real binary and talks to it over loopback.

mod support;

#[cfg(feature = "audit")]
mod audit;
mod background;
mod branching;
mod budgets;
mod command;
mod command_stream;
mod commit;
mod commit_faults;
mod config;
mod diff;
mod every_shell;
mod execctl;
mod files;
mod hardening;
mod hosts;
mod init;
mod isolation;
mod isolators;
mod layer_model;
mod lifecycle;
mod limits;
mod live_workspace;
mod metrics;
mod openapi;
mod output;
mod pool;
mod proxy;
mod reliability;
mod reload;
mod sandbox_faults;
mod session_faults;
mod session_guard;
mod shell;
mod shell_faults;
mod shell_session;
mod startup;
mod terminal_clients;
mod terminal_in_session;
mod terminals;
