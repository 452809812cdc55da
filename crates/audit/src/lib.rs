//! The eBPF audit: exec, connect and privilege changes in the daemon's cgroup, as rotated JSONL.
//!
//! `probe.c` sends records through a ring buffer to one thread, which writes them to the log.
//! Without the `probe` feature only this file is built, and the audit reports `unsupported`.

#[cfg(feature = "probe")]
mod log;
#[cfg(feature = "probe")]
mod probe;
#[cfg(feature = "probe")]
mod record;
#[cfg(feature = "probe")]
mod recorder;

use std::path::{Path, PathBuf};

#[cfg(not(feature = "probe"))]
pub use absent::{Recorder, label};
use execd_sys::process::host::ProtectionState;

#[cfg(feature = "probe")]
pub use self::probe::label;
#[cfg(feature = "probe")]
pub use self::recorder::Recorder;

const BACKUPS: usize = 3;

pub struct Config<'a> {
    pub enabled: bool,
    /// Kinds of event, by name. None means all.
    pub observe: &'a [String],
    pub file: &'a Path,
    pub max_sessions: usize,
}

/// Starts the audit, which runs until the recorder is dropped. This blocks.
///
/// The scope is the cgroup that the caller is in now, so call this before moving to one below it.
/// Call it before starting any sandbox too: only files that exist can be hidden.
pub fn start(config: &Config) -> (Option<Recorder>, ProtectionState) {
    match config.enabled.then(|| Recorder::start(config)) {
        None => (None, ProtectionState::Disabled),
        Some(Ok((recorder, gaps))) if gaps.is_empty() => (Some(recorder), ProtectionState::Active),
        Some(Ok((recorder, gaps))) => (Some(recorder), ProtectionState::Degraded(gaps.join("; "))),
        Some(Err(error)) => (None, ProtectionState::Unsupported(error.to_string())),
    }
}

/// The audit file and its backups, newest first.
pub fn files(file: &Path) -> [PathBuf; BACKUPS + 1] {
    std::array::from_fn(|age| if age == 0 { file.into() } else { file.with_added_extension(age.to_string()) })
}

#[cfg(not(feature = "probe"))]
mod absent {
    use std::io;

    pub enum Recorder {}

    impl Recorder {
        pub(super) fn start(_: &super::Config) -> io::Result<(Self, Vec<String>)> {
            Err(io::Error::other("this binary was built without the `audit` cargo feature"))
        }
    }

    pub fn label<F>(_session_id: impl std::fmt::Display, _sandbox: impl FnOnce() -> io::Result<(u32, F)>) {}
}
