//! The two ways in which the fork server starts init: as its own fork, or under bubblewrap.
//!
//! Only the fork server may call these. It has one thread and no signal handler.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;
use std::sync::Once;

use execd_sys::process::privileges::{CONTAINER_CAPABILITIES, trim_bounding_set};
use execd_sys::process::raw::fork_sibling;
use execd_sys::process::{Exec, FILE_CAPABILITIES, ProcessSpec, SHARE_MEMORY, start_child};
use execd_sys::{IoContext, netlink};
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stderr, dup2_stdin};
use rustix::fs::{Mode, OFlags, open};

use super::InitContext;
use crate::config::HOST_NAME;

/// Forks a child of the daemon that is init itself, in new namespaces. Returns its pid.
pub fn fork(context: &InitContext, share_net: bool, socket: OwnedFd, errors: OwnedFd) -> io::Result<i32> {
    // Trimming once here saves doing it for every workload. Init makes no exec, so it loses nothing.
    static TRIMMED: Once = Once::new();
    let kept = if context.is_container { CONTAINER_CAPABILITIES } else { FILE_CAPABILITIES };
    TRIMMED.call_once(|| _ = trim_bounding_set(kept));

    let mut namespaces = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS;
    namespaces.set(CloneFlags::CLONE_NEWNET, !share_net);
    // SAFETY: the server starts no thread.
    if let Some(pid) = unsafe { fork_sibling(namespaces) }.context("create the sandbox's namespaces")? {
        return Ok(pid);
    }
    let serve = || {
        dup2_stdin(socket)?;
        dup2_stderr(errors)?;
        set_up_namespaces(share_net)?;
        if !context.is_container {
            rustix::thread::set_no_new_privs(true)?;
        } else if !share_net {
            super::container::open_network_to_users()?;
        }
        super::serve(context)
    };
    std::process::exit(serve().inspect_err(|error| eprintln!("{error}")).is_err().into())
}

/// Starts `program` as a child of the daemon, with init's command line after `arguments`. Returns its pid.
pub fn run_under(
    context: &InitContext,
    program: &Path,
    arguments: Vec<OsString>,
    socket: OwnedFd,
    errors: OwnedFd,
) -> io::Result<i32> {
    const NAMESPACE: RawFd = 3;
    const BINARY: RawFd = 4;
    // Starting init by fd works even if its file is hidden or replaced.
    let binary = open("/proc/self/exe", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let init = [format!("/proc/self/fd/{BINARY}").into()].into_iter().chain(context.to_arguments(NAMESPACE));
    let argv: Vec<_> = ["bwrap".into()].into_iter().chain(arguments).chain(init).collect();
    let fds = vec![
        (0, socket),
        (2, errors.try_clone()?),
        (NAMESPACE, context.host_namespace.try_clone()?),
        (BINARY, binary),
    ];
    let exec = Exec::new(program, &mut ProcessSpec { fds, ..ProcessSpec::new(argv) })?;
    let mut failure = None;
    // SAFETY: the server has one thread and no signal handler, and the child does nothing but this.
    let pid =
        unsafe { start_child(SHARE_MEMORY | CloneFlags::CLONE_PARENT, &mut || failure = Some(exec.run())) };
    if let Err(error) = failure.map_or(Ok(()), Err).context(format_args!("run {program:?}")) {
        // The daemon must still reap the child, so it hears of this as of any failed start.
        let _ = write!(File::from(errors), "{error}");
    }
    Ok(pid.context(format_args!("run {program:?}"))?.as_raw_pid())
}

/// Does in new namespaces what bubblewrap would have done.
fn set_up_namespaces(share_net: bool) -> io::Result<()> {
    rustix::system::sethostname(HOST_NAME.as_bytes()).context("set the host name")?;
    if share_net { Ok(()) } else { raise_loopback().context("bring up the private network") }
}

/// See rtnetlink(7). The kernel then gives the interface its addresses.
fn raise_loopback() -> io::Result<()> {
    const LOOPBACK_INDEX: u32 = 1;
    let up = libc::IFF_UP.to_ne_bytes();
    // An `ifinfomsg`: any family and type, the interface, its flags, and which of them to change.
    let link = [[0; 4], LOOPBACK_INDEX.to_ne_bytes(), up, up];
    netlink::request(None, libc::RTM_NEWLINK, netlink::ACKNOWLEDGE, link.as_flattened()).map(drop)
}
