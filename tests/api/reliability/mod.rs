//! Overload, panics and long use.

mod idle;
mod overload;
#[cfg(debug_assertions)]
mod panics;
mod soak;

use crate::support::Daemon;

// A release build cannot be made to panic.

/// What each is open on, less the number of a pipe or socket. Sorted.
fn open_fds(daemon: &Daemon) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten();
    let mut targets: Vec<_> = (entries.flat_map(|entry| std::fs::read_link(entry.path())))
        .map(|target| {
            target.to_string_lossy().trim_end_matches(|c: char| c == ']' || c.is_ascii_digit()).into()
        })
        .collect();
    targets.sort();
    targets
}
