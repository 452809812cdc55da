//! Small processes that work for the daemon from outside it: the watchdog and the drain.
//!
//! Each is this binary with no environment. It starts when it is first needed, and ends when the daemon
//! closes the socket that is its standard input. It leaves the daemon's process tree and session, so
//! that whatever kills those does not reach it.

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::process::{ExitCode, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{DumpableBehavior, Pid, PidfdFlags, pidfd_open, set_dumpable_behavior, setsid};

use super::drain;
use super::reaper::Claim;
use super::{reap, watchdog};
use crate::fd::inherited_fds;
use crate::process::subcommand;

pub struct Service {
    pub argument: &'static str,
    pub process_name: &'static CStr,
    pub serve: fn() -> io::Result<()>,
}

impl Service {
    /// The socket to this service, which is started unless `socket` still leads to it. This blocks.
    pub fn connect<'a>(
        &self,
        socket: &'a mut Option<OwnedFd>,
        stdout: impl FnOnce() -> io::Result<Stdio>,
    ) -> io::Result<&'a OwnedFd> {
        let connected = match socket.take().filter(|socket| !has_hung_up(socket)) {
            Some(connected) => connected,
            None => self.start(stdout()?)?,
        };
        Ok(socket.insert(connected))
    }

    fn start(&self, stdout: Stdio) -> io::Result<OwnedFd> {
        let (socket, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let claim = Claim::before_start();
        #[allow(clippy::zombie_processes, reason = "the task below reaps it")]
        let child = subcommand(self.argument, theirs).stdout(stdout).stderr(Stdio::null()).spawn()?;
        let pid = Pid::from_child(&child);
        let claim = claim.on(pid.as_raw_pid());
        tokio::spawn(async move {
            let _ = reap(pid, pidfd_open(pid, PidfdFlags::empty()).ok()).await;
            drop(claim);
        });
        Ok(socket)
    }

    #[allow(unsafe_code)]
    fn run(&self) -> io::Result<()> {
        // Closes them.
        drop(inherited_fds()?);
        // It has the daemon's rights and none of a workload's confinement.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        rustix::thread::set_name(self.process_name)?;
        // SAFETY: `main` has only just begun, so this process has one thread.
        match unsafe { libc::fork() } {
            0 => {
                setsid()?;
                (self.serve)()
            }
            1.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn has_hung_up(socket: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

/// Does the work of the watchdog or the drain if the arguments ask for it. Returns `None` in every
/// other process. `main` must call this before it opens a file or starts a thread.
pub fn run_service_if_asked() -> Option<ExitCode> {
    let argument = std::env::args_os().nth(1)?;
    let service =
        [watchdog::SERVICE, drain::SERVICE].into_iter().find(|service| argument == service.argument)?;
    Some(if service.run().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
