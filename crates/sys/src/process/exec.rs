//! Starting a program: the steps that the daemon and a sandbox's init share.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicI32;

use nix::sched::CloneFlags;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;

use super::raw::last_errno;
use super::spec::ProcessSpec;

const STACK_BYTES: usize = 64 << 10;
/// A multiple of every page size.
const GUARD_BYTES: usize = 64 << 10;
/// The fds that a child needs until exec are moved to this number or above, so that giving the
/// program its own fds, whose numbers are lower, cannot overwrite one.
pub const FIRST_PRIVATE_FD: RawFd = 64;

/// Strings as `execve` takes them.
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(texts: impl Iterator<Item = Vec<u8>>) -> io::Result<Self> {
        let owned = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = owned.iter().map(|text| text.as_ptr()).chain([null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }
}

/// A program made ready by the parent, so that the child needs only system calls.
pub struct Exec {
    file: CString,
    argv: Strings,
    env: Strings,
    fds: Vec<(RawFd, OwnedFd)>,
}

impl Exec {
    /// Takes the fds out of `spec`. `file` is its program, located.
    pub fn new(file: &Path, spec: &mut ProcessSpec) -> io::Result<Self> {
        let given = std::mem::take(&mut spec.fds);
        let mut fds = Vec::new();
        let nothing = File::options().read(true).write(true).open("/dev/null");
        for stream in (0..=2).filter(|stream| given.iter().all(|(number, _)| number != stream)) {
            let nothing =
                nothing.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))?;
            fds.push((stream, fcntl_dupfd_cloexec(nothing, FIRST_PRIVATE_FD)?));
        }
        for (number, fd) in given {
            fds.push((number, fcntl_dupfd_cloexec(fd, FIRST_PRIVATE_FD)?));
        }
        Ok(Self {
            file: CString::new(file.as_os_str().as_bytes())?,
            argv: Strings::new(spec.argv.iter().map(|word| word.as_bytes().into()))?,
            env: Strings::new(
                spec.env.iter().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat()),
            )?,
            fds,
        })
    }

    /// The numbers of the fds that the child needs for `place_fds`.
    pub fn needed_fds(&self) -> impl Iterator<Item = RawFd> {
        self.fds.iter().map(|(_, fd)| fd.as_raw_fd())
    }

    pub fn standard_input(&self) -> &OwnedFd {
        &self.fds.iter().find(|(number, _)| *number == 0).expect("every standard stream is filled in").1
    }

    /// # Safety
    ///
    /// The caller must be a new child that uses no fd below `FIRST_PRIVATE_FD` afterwards.
    pub unsafe fn place_fds(&self) -> Result<(), Errno> {
        // SAFETY: by the caller's promise, nothing will use an fd that this replaces.
        let placed = self.fds.iter().all(|(number, fd)| unsafe { libc::dup2(fd.as_raw_fd(), *number) } >= 0);
        if placed { Ok(()) } else { Err(last_errno()) }
    }

    /// Returns only on failure.
    pub fn become_program(&self) -> Errno {
        // SAFETY: both lists end in a null pointer, and their strings live as long as `self`.
        unsafe { libc::execve(self.file.as_ptr(), self.argv.pointers.as_ptr(), self.env.pointers.as_ptr()) };
        last_errno()
    }

    /// `place_fds`, then `become_program`.
    ///
    /// # Safety
    ///
    /// As for `place_fds`.
    pub unsafe fn run(&self) -> Errno {
        // SAFETY: the caller makes the same promise.
        unsafe { self.place_fds() }.err().unwrap_or_else(|| self.become_program())
    }
}

/// Carries the reason why a child did not reach exec. The child may have a copy of its parent's memory,
/// so a variable would not do.
pub struct FailurePipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl FailurePipe {
    pub fn new() -> Result<Self, Errno> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self { reader, writer: fcntl_dupfd_cloexec(writer, FIRST_PRIVATE_FD)? })
    }

    /// The number of the fd that the child needs for `send`.
    pub fn needed_fd(&self) -> RawFd {
        self.writer.as_raw_fd()
    }

    /// Runs in the child. `step` is the caller's number for what failed.
    pub fn send(&self, step: u8, errno: Errno) {
        let [a, b, c, d] = errno.raw_os_error().to_ne_bytes();
        let _ = rustix::io::write(&self.writer, &[step, a, b, c, d]);
    }

    /// Runs in the parent, after `start_child`. `None` means that the program is running.
    pub fn receive(self) -> Option<(u8, io::Error)> {
        let mut failure = [0; 5];
        let is_whole = rustix::io::read(&self.reader, &mut failure) == Ok(failure.len());
        let [step, errno @ ..] = failure;
        is_whole.then(|| (step, io::Error::from_raw_os_error(i32::from_ne_bytes(errno))))
    }
}

/// The child shares its parent's memory until exec, as in `posix_spawn`, so that nothing is copied.
pub const SHARE_MEMORY: CloneFlags = CloneFlags::CLONE_VM;

/// A child's stack. An overflow hits the guard below it, and so cannot write to the parent's memory.
pub(super) struct Stack {
    base: *mut c_void,
    bytes: usize,
}

impl Stack {
    pub(super) fn new(bytes: usize) -> Result<Self, Errno> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let base = unsafe { libc::mmap(null_mut(), GUARD_BYTES + bytes, libc::PROT_NONE, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(last_errno());
        }
        let stack = Self { base, bytes };
        let usable = base.wrapping_byte_add(GUARD_BYTES);
        // SAFETY: the range lies inside the mapping, which nothing uses yet.
        let result = unsafe { libc::mprotect(usable, bytes, libc::PROT_READ | libc::PROT_WRITE) };
        if result == 0 { Ok(stack) } else { Err(last_errno()) }
    }

    pub(super) fn top(&self) -> *mut c_void {
        self.base.wrapping_byte_add(GUARD_BYTES + self.bytes)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: this owns the mapping, and the child that ran on it has called exec or ended.
        unsafe { libc::munmap(self.base, GUARD_BYTES + self.bytes) };
    }
}

/// Runs `child` in a new process, and waits until that has called exec or ended.
///
/// # Safety
///
/// `child` must stay within a few small frames. Unless this process has one thread, it may make
/// only plain system calls. No signal handler may run in it.
pub unsafe fn start_child(flags: CloneFlags, child: &mut dyn FnMut()) -> Result<Pid, Errno> {
    // SAFETY: the caller makes the same promise.
    unsafe { start_child_noting_pid(flags, &AtomicI32::new(0), child) }
}

/// The kernel stores the pid in `noted` before the child runs, so other threads know it during the wait.
///
/// # Safety
///
/// As for `start_child`.
pub unsafe fn start_child_noting_pid(
    flags: CloneFlags,
    noted: &AtomicI32,
    mut child: &mut dyn FnMut(),
) -> Result<Pid, Errno> {
    extern "C" fn enter(child: *mut c_void) -> c_int {
        // SAFETY: it points to the argument below, whose owner sleeps for as long as this runs.
        unsafe { (*child.cast::<&mut dyn FnMut()>())() };
        127
    }
    let stack = Stack::new(STACK_BYTES)?;
    let flags = flags.bits() | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID | libc::SIGCHLD;
    // SAFETY: this thread sleeps until the child execs or exits, so the child alone uses `stack`
    // and `child`. The caller answers for what that does. The kernel writes one aligned word to `noted`.
    let pid = unsafe { libc::clone(enter, stack.top(), flags, (&raw mut child).cast(), noted.as_ptr()) };
    Pid::from_raw(pid.max(0)).ok_or_else(last_errno)
}
