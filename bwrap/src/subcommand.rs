//! Runs this binary as a fork server, a sandbox's init or the layer reader.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitCode;

use execd_sys::fd::inherited_fds;
use execd_sys::process::raw::default_signal_dispositions;

use crate::fork_server;
use crate::init::{COMMAND, InitContext, serve};

/// The `main` of `execd-init`.
pub fn run_as_small_program() -> ExitCode {
    run_if_asked().unwrap_or_else(|| {
        // This also keeps the text in the program, where the daemon looks for it.
        eprintln!("{}: only execd runs this program", std::hint::black_box(fork_server::BUILD));
        ExitCode::FAILURE
    })
}

/// Does the work of a fork server, a reader or an init if the arguments ask for it. Returns `None` in
/// every other process.
///
/// This must be the first thing that `main` does.
pub fn run_if_asked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let stage: fn(Vec<OsString>, Vec<OwnedFd>) -> io::Result<()> = match arguments.next()?.to_str()? {
        fork_server::COMMAND => |arguments, inherited| {
            drop(inherited);
            fork_server::serve(&arguments)
        },
        execd_layers::reader::COMMAND => |_, inherited| {
            drop(inherited);
            execd_layers::reader::serve()
        },
        COMMAND => |arguments, inherited| serve(&InitContext::recover(&arguments, inherited)?),
        _ => return None,
    };
    let inherited = inherited_fds();
    // A signal with a handler would reach PID 1, and one that is ignored would stay so in the workload.
    default_signal_dispositions();
    match inherited.and_then(|fds| stage(arguments.collect(), fds)) {
        Ok(()) => Some(ExitCode::SUCCESS),
        Err(error) => {
            eprintln!("{error}");
            Some(ExitCode::FAILURE)
        }
    }
}
