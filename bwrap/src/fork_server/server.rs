//! The fork server: this same binary under a hidden command, with one thread and no environment.
//!
//! It is small, so forking it is cheap. Its children become the daemon's own, so they are not
//! disturbed when it is replaced. It exits when the daemon closes its socket.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use execd_sys::fd::{fd_path, raise_fd_limit};
use execd_sys::frames::{Incoming, Outgoing};
use execd_sys::process::raw::{fork_sibling, trim_bounding_set};
use execd_sys::process::{BORROW_MEMORY, Exec, FILE_WORK, PARKING, map_own_ids, start_child};
use execd_sys::{Failure, IoContext};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{dup2_stderr, dup2_stdin};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::template;
use crate::backend;
use crate::init::{self, Entry};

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
pub type Answer = Result<i32, Failure>;

pub fn serve(arguments: &[OsString]) -> io::Result<()> {
    rustix::thread::set_name(c"execd-forks")?;
    // The daemon may have lowered its own limit, which is not meant for the sandboxes.
    raise_fd_limit();
    let (socket, mut incoming) = (io::stdin(), Incoming::default());
    let entry = match !arguments.is_empty() {
        false if !execd_sys::fs::may_mount() => Err(restart_in_user_namespace().unwrap_err()),
        in_user_namespace => template::enter(in_user_namespace),
    };
    while incoming.fill(&socket)? {
        while let Some((id, order, fds)) = incoming.next()? {
            let forked = match &entry {
                Ok(entry) => {
                    fds.and_then(|fds| fork(entry, order, fds)).map_err(|error| Failure::from(&error))
                }
                Err(error) => Err(Failure::from(error)),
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
        .context("create a user namespace, which a daemon that is not root with CAP_SYS_ADMIN needs")?;
    map_own_ids(&File::open("/proc")?.into(), (0, uid), (0, gid)).context("map ids in a user namespace")?;
    Err(Command::new("/proc/self/exe").arg0("execd").args([COMMAND, "userns"]).exec())
        .context("restart in a user namespace")
}

fn fork(entry: &Entry, order: Order, fds: Vec<OwnedFd>) -> io::Result<i32> {
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or_else(|| io::Error::other("an order lacks a descriptor"));
    let (socket, errors) = (next()?, next()?);
    match order {
        Order::Init { share_net } => fork_init(entry, share_net, socket, errors),
        Order::Run { program: Some(program), arguments } => run(entry, &program, arguments, socket, errors),
        Order::Run { program: None, arguments } => {
            let in_memory = fcntl_dupfd_cloexec(next()?, PARKING)?;
            run(entry, &fd_path(&in_memory), arguments, socket, errors)
        }
    }
}

fn fork_init(entry: &Entry, share_net: bool, socket: OwnedFd, errors: OwnedFd) -> io::Result<i32> {
    // Once here rather than for every workload. It takes nothing from init, which makes no exec.
    static TRIMMED: Once = Once::new();
    TRIMMED.call_once(|| _ = trim_bounding_set(FILE_WORK));

    let mut namespaces = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    namespaces.set(CloneFlags::CLONE_NEWNET, !share_net);
    #[allow(unsafe_code)]
    // SAFETY: the server starts no thread.
    if let Some(pid) = unsafe { fork_sibling(namespaces) }.context("create the sandbox's namespaces")? {
        return Ok(pid);
    }
    let serve = || {
        dup2_stdin(socket)?;
        dup2_stderr(errors)?;
        backend::furnish_namespaces(share_net)?;
        init::serve(entry)
    };
    std::process::exit(serve().inspect_err(|error| eprintln!("{error}")).is_err().into())
}

fn run(
    entry: &Entry,
    program: &Path,
    arguments: Vec<OsString>,
    socket: OwnedFd,
    errors: OwnedFd,
) -> io::Result<i32> {
    const NAMESPACE: RawFd = 3;
    const BINARY: RawFd = 4;
    // Starting init by descriptor works even if its file is hidden or replaced.
    let binary = open("/proc/self/exe", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let init = [format!("/proc/self/fd/{BINARY}").into()].into_iter().chain(entry.to_arguments(NAMESPACE));
    let argv: Vec<_> = ["bwrap".into()].into_iter().chain(arguments).chain(init).collect();
    let fds = vec![
        (0, socket),
        (2, errors.try_clone()?),
        (NAMESPACE, entry.host_namespace.try_clone()?),
        (BINARY, binary),
    ];
    let (exec, mut failure) = (Exec::new(program, &argv, std::iter::empty(), fds)?, None);
    #[allow(unsafe_code)]
    // SAFETY: the server has one thread and no signal handler, and the child does nothing but this.
    let pid =
        unsafe { start_child(BORROW_MEMORY | CloneFlags::CLONE_PARENT, &mut || failure = Some(exec.run())) };
    if let Err(error) = failure.map_or(Ok(()), Err).context(format_args!("run {program:?}")) {
        // The daemon must still reap the child, so it hears of this as of any failed start.
        let _ = write!(File::from(errors), "{error}");
    }
    Ok(pid.context(format_args!("run {program:?}"))?.as_raw_pid())
}
