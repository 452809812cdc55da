//! The fork server: this same binary under a hidden command, with one thread and no environment.
//!
//! It is small, so forking it is cheap. Its children become the daemon's own, so they are not
//! disturbed when it is replaced. It exits when the daemon closes its socket.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Once;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{dup2_stderr, dup2_stdin};
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::{native, template};
use crate::init::{self, Entry, map_own_ids};
use crate::protocol::{Incoming, Outgoing};
use crate::{Context, descriptor_path, sys};

pub const COMMAND: &str = "--sandbox-server";

/// Each carries init's socket, and a pipe on which the child explains a failed start.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The child is init, in new namespaces.
    Init { share_net: bool },
    /// The child runs a program, with init's command line after these arguments. If it has no
    /// path, it is the third descriptor.
    Run { program: Option<PathBuf>, arguments: Vec<OsString> },
}

/// The child's pid, or why there is none.
pub type Answer = Result<i32, String>;

pub fn serve(arguments: &[OsString]) -> io::Result<()> {
    rustix::thread::set_name(c"execd-forks")?;
    let (socket, mut incoming) = (io::stdin(), Incoming::default());
    let entry = match !arguments.is_empty() {
        false if !crate::may_mount() => Err(restart_in_user_namespace().unwrap_err()),
        in_user_namespace => template::enter(in_user_namespace),
    };
    while incoming.fill(&socket)? {
        while let Some((id, order, fds)) = incoming.next()? {
            let forked = match &entry {
                Ok(entry) => fork(entry, order, fds).map_err(|error| error.to_string()),
                Err(error) => Err(error.to_string()),
            };
            Outgoing::new(id, &forked, Vec::new())?.send(&socket)?;
        }
        if entry.is_err() {
            break;
        }
    }
    Ok(())
}

/// Gives a daemon that may not mount the right to. Without the exec, the children's memory would
/// belong to the outer namespace, and they could not write their own id maps.
fn restart_in_user_namespace() -> io::Result<Infallible> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    unshare(CloneFlags::CLONE_NEWUSER)
        .step("create a user namespace, which a daemon that is not root with CAP_SYS_ADMIN needs")?;
    map_own_ids(&File::open("/proc")?.into(), (0, uid), (0, gid)).step("map ids in a user namespace")?;
    Err(Command::new("/proc/self/exe").arg0("execd").args([COMMAND, "userns"]).exec())
        .step("restart in a user namespace")
}

fn fork(entry: &Entry, order: Order, fds: Vec<OwnedFd>) -> io::Result<i32> {
    let mut namespaces = CloneFlags::empty();
    if let Order::Init { share_net } = order {
        namespaces = CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS;
        namespaces.set(CloneFlags::CLONE_NEWNET, !share_net);
        // Once here rather than for every workload. It takes nothing from init, which makes no exec.
        static TRIMMED: Once = Once::new();
        TRIMMED.call_once(|| _ = sys::trim_bounding_set(init::FILE_WORK));
    }
    #[allow(unsafe_code)]
    // SAFETY: the server starts no thread.
    match unsafe { sys::fork_sibling(namespaces) }.step("create the sandbox's namespaces")? {
        Some(pid) => Ok(pid),
        None => {
            let Err(error) = become_child(entry, order, fds);
            eprintln!("{error}");
            std::process::exit(1)
        }
    }
}

fn become_child(entry: &Entry, order: Order, fds: Vec<OwnedFd>) -> io::Result<Infallible> {
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or_else(|| io::Error::other("an order lacks a descriptor"));
    dup2_stdin(next()?)?;
    dup2_stderr(next()?)?;
    match order {
        Order::Init { share_net } => {
            native::furnish_namespaces(share_net)?;
            init::serve(entry)?;
            std::process::exit(0)
        }
        Order::Run { program, arguments } => {
            let in_memory = program.is_none().then(next).transpose()?;
            let program = program.or(in_memory.as_ref().map(descriptor_path)).unwrap_or_default();
            // Starting init by descriptor works even if its file is hidden or replaced.
            let binary = open("/proc/self/exe", OFlags::PATH, Mode::empty())?;
            let mut command = Command::new(&program);
            command.arg0("bwrap").args(arguments).arg(descriptor_path(&binary)).args(entry.to_arguments()?);
            Err(command.exec()).step(format_args!("run {program:?}"))
        }
    }
}
