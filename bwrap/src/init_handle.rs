//! The daemon's hold on a sandbox's init process.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, kill_process, pidfd_getfd, pidfd_open, pidfd_send_signal,
};

pub enum InitHandle {
    /// The daemon's own child, whose pid no other process can get until it is reaped. That saves an fd.
    /// `None` once it may be reaped.
    Child(Mutex<Option<Pid>>),
    /// Bubblewrap's child.
    Pidfd(OwnedFd),
}

impl InitHandle {
    pub fn kill(&self) {
        // These fail only if it has ended.
        match self {
            Self::Child(pid) => _ = pid.lock().as_ref().map(|pid| kill_process(*pid, Signal::KILL)),
            Self::Pidfd(pidfd) => _ = pidfd_send_signal(pidfd, Signal::KILL),
        }
    }

    /// Kills it, and gives up its pid. This must come before it is reaped.
    pub fn release(&self) {
        self.kill();
        if let Self::Child(pid) = self {
            pid.lock().take();
        }
    }

    /// As the daemon sees it.
    pub fn pid(&self) -> io::Result<u32> {
        let pid = match self {
            Self::Child(pid) => pid.lock().map(|pid| pid.as_raw_pid().cast_unsigned()),
            Self::Pidfd(pidfd) => {
                let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()))?;
                info.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
            }
        };
        pid.ok_or_else(ended)
    }

    /// Copies of init's fds with these numbers. This takes the right to trace it.
    pub fn copy_fds(&self, numbers: &[RawFd]) -> io::Result<Vec<OwnedFd>> {
        let opened;
        let pidfd = match self {
            Self::Child(pid) => {
                let pid = pid.lock();
                opened = pidfd_open(pid.ok_or_else(ended)?, PidfdFlags::empty())?;
                &opened
            }
            Self::Pidfd(pidfd) => pidfd,
        };
        numbers.iter().map(|number| Ok(pidfd_getfd(pidfd, *number, PidfdGetfdFlags::empty())?)).collect()
    }
}

fn ended() -> io::Error {
    io::Error::other("the sandbox has ended")
}
