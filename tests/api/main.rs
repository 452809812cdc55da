//! Black-box tests: each starts the real binary and talks to it over loopback.

mod support;

mod command;
mod command_stream;
mod every_shell;
mod shell;
mod shell_session;
