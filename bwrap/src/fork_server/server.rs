//! The fork server: `execd-init`, or else the daemon's own program under a hidden command, with one thread and no environment.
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

use execd_sys::fd::{fd_path, raise_fd_limit};
use execd_sys::frames::{Incoming, Outgoing};
use execd_sys::process::{FIRST_PRIVATE_FD, map_own_ids, own_ids};
use execd_sys::{Failure, IoContext};
use nix::sched::{CloneFlags, unshare};
use rustix::io::fcntl_dupfd_cloexec;
use serde::{Deserialize, Serialize};

use super::{read_only_program, small_program, template};
use crate::init::{self, InitContext};

pub const COMMAND: &str = "--sandbox-server";
/// The argument of the server that starts the sandboxes of the container profile.
pub const CONTAINERS: &str = "containers";
/// The argument of a server that is root only in a user namespace.
pub const IN_USER_NAMESPACE: &str = "userns";
/// The argument that the server adds when it restarts.
const RESTARTED: &str = "restarted";

/// Each carries init's socket, and a pipe on which the child explains a failed start.
#[derive(Serialize, Deserialize)]
pub enum ForkRequest {
    /// The child is init, in new namespaces.
    Init { share_net: bool },
    /// The child runs a program, with init's command line after these arguments. If it has no
    /// path, it is the third fd.
    Run { program: Option<PathBuf>, arguments: Vec<OsString> },
}

/// The child's pid, or why there is none.
pub type ForkReply = Result<i32, Failure>;

pub fn serve(arguments: &[OsString]) -> io::Result<()> {
    rustix::thread::set_name(c"execd-forks")?;
    // The daemon may have lowered its own limit, which is not meant for the sandboxes.
    raise_fd_limit();
    let socket = io::stdin();
    let mut incoming = Incoming::default();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    if !has(RESTARTED) {
        // Every sandbox inherits it. Later, `/proc` is read-only.
        let _ = execd_sys::process::WorkloadScore::get().apply_to_self();
    }
    let context = match has(RESTARTED) {
        false => Err(restart(arguments).unwrap_err()),
        true => template::enter(has(IN_USER_NAMESPACE), has(CONTAINERS)),
    };
    while incoming.fill(&socket)? {
        while let Some((id, request, fds)) = incoming.next_frame()? {
            let forked = match &context {
                Ok(context) => {
                    fds.and_then(|fds| fork(context, request, fds)).map_err(|error| Failure::from(&error))
                }
                Err(error) => Err(Failure::from(error)),
            };
            Outgoing::new(id, &forked, Vec::new())?.send(&socket)?;
        }
        if context.is_err() {
            break;
        }
    }
    Ok(())
}

/// Starts the server again from a read-only mount, and in a user namespace if it may not mount.
/// Without the exec, the children's memory would belong to the outer namespace, and they could not
/// write their own id maps.
fn restart(arguments: &[OsString]) -> io::Result<Infallible> {
    let needs_namespace = !execd_sys::fs::may_mount();
    if needs_namespace {
        enter_user_namespace()?;
    }
    read_only_program::prepare()?;
    let exec = |program: OwnedFd| {
        let mut command = Command::new(fd_path(&program));
        command.arg0("execd").args([COMMAND, RESTARTED]).args(arguments);
        command.args(needs_namespace.then_some(IN_USER_NAMESPACE)).exec()
    };
    // A security module may refuse to run the copy.
    let _ = small_program::find().map(|program| read_only_program::from_bytes(&program).map(exec));
    Err(exec(read_only_program::running()?)).context("restart the fork server")
}

fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = own_ids();
    unshare(CloneFlags::CLONE_NEWUSER)
        .context("create a user namespace, which a daemon that is not root with CAP_SYS_ADMIN needs")?;
    map_own_ids(&File::open("/proc")?.into(), (0, uid), (0, gid)).context("map ids in a user namespace")
}

fn fork(context: &InitContext, request: ForkRequest, fds: Vec<OwnedFd>) -> io::Result<i32> {
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or_else(|| io::Error::other("a request lacks a descriptor"));
    let socket = next()?;
    let errors = next()?;
    match request {
        ForkRequest::Init { share_net } => init::fork(context, share_net, socket, errors),
        ForkRequest::Run { program: Some(program), arguments } => {
            init::run_under(context, &program, arguments, socket, errors)
        }
        ForkRequest::Run { program: None, arguments } => {
            let in_memory = fcntl_dupfd_cloexec(next()?, FIRST_PRIVATE_FD)?;
            init::run_under(context, &fd_path(&in_memory), arguments, socket, errors)
        }
    }
}
