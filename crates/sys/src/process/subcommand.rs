//! Starts this binary again, as one of the daemon's helper processes.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// This binary with `argument`, in its own process group, with `socket` as its standard input.
pub fn subcommand(argument: &str, socket: impl Into<OwnedFd>) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("execd").arg(argument).current_dir("/").process_group(0);
    // The environment is empty from the start, or the daemon's secrets would stay readable in /proc.
    command.env_clear().stdin(socket.into()).stdout(Stdio::null());
    command
}
