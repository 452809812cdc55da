//! The table of all budgets, and the settings that give their limits.

use execd_conf::Settings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::budget::Budget;

/// Each row gives a budget, its setting, the limit that the settings give it, and what a refused client can do.
macro_rules! budgets {
    ($($(#[$doc:meta])* $name:ident: $setting:ident, $limit:expr, $advice:literal;)*) => {
        $($(#[$doc])* pub static $name: Budget =
            Budget::new(stringify!($setting), $advice, |settings| $limit(&settings.$setting));)*

        pub static ALL: &[&Budget] = &[$(&$name),*];
    };
}

budgets! {
    /// Bytes of request bodies, from their first byte until the request has no more use for them.
    BODIES: bodies_total_max_bytes, bytes, "try again later";
    /// Bytes of replies that wait for their clients to read them.
    STREAMS: streams_total_max_bytes, bytes, "read or close the streams that are open";
    /// Bytes of output kept for commands, background runs and terminals.
    LOGS: logs_total_max_bytes, bytes, "try again later";
    /// Bytes of saved shell state, in sessions and their checkpoints.
    SHELL_STATE: shell_state_total_max_bytes, bytes, "delete a checkpoint or a session first";
    /// Sessions that have ended and can still be looked up.
    RETAINED_SESSIONS: max_retained_sessions, count, "purge an ended session first";
    SESSIONS: max_sessions, count, "delete a session first";
    /// Runs in isolated sessions and in shell sessions.
    RUNS: max_runs, count, "wait for a run or stop one";
    COMMANDS: max_commands, count, "wait for one to end, or stop one";
    SHELL_SESSIONS: max_shell_sessions, count, "wait for one to end, or stop one";
    TERMINALS: max_terminals, count, "delete a terminal first";
    CONTEXTS: max_contexts, count, "delete a context first";
    /// SQL calls in progress, each of which has a connection to the database.
    SQL_CALLS: max_sql_calls, count, "wait for one to end, or interrupt one";
    /// File requests in progress, each of which has a thread.
    FILE_REQUESTS: max_file_requests, count, "try again later";
    /// Pulls, pushes, loads and saves in progress.
    IMAGE_TRANSFERS: max_image_transfers, count, "try again later";
    CONNECTIONS: max_connections, count, "close a connection or delete a session";
    /// Connections that sessions with a `network` have made through the relay.
    RELAYED_CONNECTIONS: max_relayed_connections, count, "close a connection in a session";
    /// Nothing reserves from it: it is the daemon's soft `RLIMIT_NOFILE`, which the kernel enforces.
    DESCRIPTORS: max_descriptors, fds,
        "close a connection, delete a session, or raise the limit on open files (RLIMIT_NOFILE)";
}

fn bytes(size: &execd_conf::Size) -> u64 {
    size.ceiling()
}

fn count(count: &usize) -> u64 {
    *count as u64
}

fn fds(count: &Option<usize>) -> u64 {
    let hard_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    count.map_or(hard_limit, |count| hard_limit.min(count as u64))
}

/// Puts the limits of `settings` in force.
pub fn configure(settings: &Settings) {
    for budget in ALL {
        budget.configure(settings);
    }
    let limit = Rlimit { current: Some(DESCRIPTORS.limit()), ..getrlimit(Resource::Nofile) };
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!(%error, "cannot apply max_descriptors");
    }
}
