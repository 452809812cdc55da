//! Black-box tests: each starts the real binary and talks to it over loopback.

mod support;

mod files;
mod shell;
