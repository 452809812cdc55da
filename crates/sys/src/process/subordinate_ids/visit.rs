//! Runs a closure in a user namespace.
//!
//! A thread cannot enter one, but a process that shares the daemon's memory and fds can. As after
//! `vfork`, the calling thread sleeps, and the child has its thread-local storage. So to the rest of the
//! daemon, the child is that thread.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, set_parent_process_death_signal, waitpid};

use crate::IoContext;
use crate::process::exec::Stack;
use crate::process::raw::last_errno;

/// As large as that of any thread of the daemon. Only what is used takes memory.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// The daemon's pid, while a child stands in for this thread.
    static DAEMON: Cell<Option<Pid>> = const { Cell::new(None) };
}

pub fn run<T>(namespace: BorrowedFd, work: impl FnOnce() -> T) -> io::Result<T> {
    if DAEMON.get().is_some() {
        return Ok(work());
    }
    let mut work = Some(work);
    let mut outcome = None;
    DAEMON.set(Some(getpid()));
    let started = in_child(&mut || {
        let entered = setns(namespace, CloneFlags::CLONE_NEWUSER);
        die_with_daemon();
        outcome = work.take().map(|work| entered.map(|()| catch_unwind(AssertUnwindSafe(work))));
    });
    DAEMON.set(None);
    started.context("start a process for the subordinate ids")?;
    let Some(outcome) = outcome else {
        // Like a thread, it may have held a lock or left memory half written.
        eprintln!("a process that shared the daemon's memory was killed");
        std::process::abort();
    };
    Ok(outcome
        .context("enter the namespace of the subordinate ids")?
        .unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Inside `as_container_root`, call this again after a change of ids, which undoes it. Elsewhere it does
/// nothing. A child that outlived the daemon would keep its port and its locks.
pub fn die_with_daemon() {
    let Some(daemon) = DAEMON.get() else { return };
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    if getppid() != Some(daemon) {
        // SAFETY: this ends the process without running anything, and the daemon is gone already.
        unsafe { libc::_exit(1) };
    }
}

/// Returns when the child has ended.
fn in_child(mut child: &mut dyn FnMut()) -> io::Result<()> {
    extern "C" fn enter(child: *mut c_void) -> c_int {
        // SAFETY: it points to the argument below, whose owner sleeps for as long as this runs.
        unsafe { (*child.cast::<&mut dyn FnMut()>())() };
        0
    }
    let stack = Stack::new(STACK_BYTES)?;
    // The child inherits the mask, so a signal for the whole process group is handled only once.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // With no exit signal, only a wait for such children can reap it.
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
    // SAFETY: this thread sleeps until the child exits, so the child alone uses `stack`, `child` and the
    // thread's local storage. Locks and fds work between the two processes as between threads. The
    // caller ends the daemon if the child does not finish.
    let pid = unsafe { libc::clone(enter, stack.top(), flags, (&raw mut child).cast()) };
    let started: Result<Pid, Errno> = Pid::from_raw(pid.max(0)).ok_or_else(last_errno);
    let _ = mask.thread_set_mask();
    let pid = started?;
    let _ =
        retry_on_intr(|| waitpid(Some(pid), WaitOptions::from_bits_retain(libc::__WCLONE.cast_unsigned())));
    Ok(())
}
