//! Black-box tests: each starts the real binary and talks to it over loopback.

mod branching;
mod budgets;
mod commands;
mod daemon;
mod execctl;
mod files;
mod http;
mod image_sessions;
mod image_store;
mod layers;
mod lifecycle;
mod live_workspace;
mod machine;
mod network;
mod registries;
mod reliability;
mod sandbox;
mod sessions;
mod shell;
mod snapshots;
mod support;
mod terminals;
