//! Terminals.

mod clients;
mod in_session;
mod on_host;
