//! Black-box tests: each starts the real binary and talks to it over loopback.

mod support;

mod background;
mod commit;
mod diff;
mod isolation;
mod layer_model;
mod lifecycle;
mod limits;
mod output;
mod pool;
mod files;
mod shell;
mod startup;
mod command;
mod command_stream;
mod every_shell;
mod shell_session;
mod metrics;
mod proxy;
mod terminal_clients;
mod terminal_in_session;
mod terminals;
