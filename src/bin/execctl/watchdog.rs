//! A second execctl process, which is the private daemon's parent. It cleans up when the first one
//! ends, however that ends: SIGKILL and a closed terminal included.

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdout};

use crate::show;

/// Followed by the directory, and the daemon's command line.
pub const COMMAND: &str = "__keep-daemon";
/// While the directory holds a file of this name, it is not removed.
pub const KEEP: &str = "keep";

pub fn run_if_asked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == COMMAND)?;
    let directory = PathBuf::from(arguments.next()?);
    let daemon = arguments.next()?;
    let watched = watch(&directory, Command::new(daemon), arguments.collect());
    Some(watched.and(remove_unless_kept(&directory)).map_or_else(
        |error| {
            show::note(show::cause(&error));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

fn watch(directory: &Path, mut daemon: Command, arguments: Vec<OsString>) -> Result<()> {
    // Leave the terminal's session, and so its signals, before there is anything to clean up.
    setsid()?;
    if !directory.join(KEEP).exists() {
        DirBuilder::new()
            .mode(0o700)
            .create(directory)
            .with_context(|| format!("cannot make {directory:?}"))?;
    }
    let spawned = daemon.args(arguments).stdin(Stdio::null()).spawn();
    let mut daemon = spawned.with_context(|| format!("cannot start {:?}", daemon.get_program()))?;
    let pid = Pid::from_child(&daemon);
    // The first execctl holds the other end, so this pipe closes when that process ends.
    let parent_pipe = io::stdin();
    // gVisor and old kernels have no pidfd, and `doctor` must work there.
    let exit = pidfd_open(pid, PidfdFlags::empty()).ok();
    let mut either = vec![PollFd::new(&parent_pipe, PollFlags::IN)];
    either.extend(exit.as_ref().map(|exit| PollFd::new(exit, PollFlags::IN)));
    if exit.is_none() {
        // The first execctl then learns of a failed start only by the end of the daemon's log.
        let null = File::options().write(true).open("/dev/null")?;
        dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
    }
    let waited = rustix::io::retry_on_intr(|| poll(&mut either, None));
    kill_process(pid, Signal::TERM)?;
    daemon.wait()?;
    waited.map(drop).context("cannot watch the daemon")
}

fn remove_unless_kept(directory: &Path) -> Result<()> {
    if directory.join(KEEP).exists() { Ok(()) } else { Ok(execd_layers::remove_tree(directory)?) }
}
