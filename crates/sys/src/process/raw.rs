//! The system calls on processes that no safe crate wraps.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::RawFd;

use rustix::io::Errno;

/// Undoes any handler, and any "ignore" that was inherited, as from `nohup` or a shell's `&`.
pub fn default_signal_dispositions() {
    // All zeros mean `SIG_DFL`, no flags and no mask, in every architecture's layout. The C library
    // would refuse the two signals that it reserves, which its own `posix_spawn` leaves ignored.
    let default_action = [0_u64; 8];
    let mask_bytes = size_of::<u64>();
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the kernel only reads the action, which is larger than its `sigaction`, and the
        // default installs no handler, so no code of ours can run in signal context.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, default_action.as_ptr(), 0_usize, mask_bytes)
        };
    }
}

/// Forks into these new namespaces. The child's parent is this process's own. Returns its pid, or
/// `None` in the child.
///
/// # Safety
///
/// This process must have one thread.
pub unsafe fn fork_sibling(namespaces: nix::sched::CloneFlags) -> io::Result<Option<i32>> {
    let flags = libc::c_long::from(namespaces.bits() | libc::CLONE_PARENT | libc::SIGCHLD);
    // SAFETY: with no stack and no CLONE_VM this is a plain fork, and by the caller's promise no lock
    // is held. The C library's cached thread id goes stale, which only its threads would notice.
    match unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) } {
        0 => Ok(None),
        pid => i32::try_from(pid).ok().filter(|pid| *pid > 0).map(Some).ok_or_else(io::Error::last_os_error),
    }
}

/// Closes every fd but those in `kept`, which is sorted.
///
/// # Safety
///
/// The caller must be a new child, with a table of fds of its own, that uses no other fd afterwards.
pub unsafe fn close_fds_except(kept: &[RawFd]) -> Result<(), Errno> {
    let mut first = 0;
    for next_kept in kept.iter().map(|number| number.cast_unsigned()).chain([u32::MAX]) {
        // SAFETY: by the caller's promise, nothing will use an fd that this closes.
        if first < next_kept && unsafe { libc::syscall(libc::SYS_close_range, first, next_kept - 1, 0) } != 0
        {
            return Err(last_errno());
        }
        first = next_kept.saturating_add(1);
    }
    Ok(())
}

/// One step of a classic BPF program, laid out as `sock_filter`.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
#[repr(C)]
pub struct Instruction(pub u16, pub u8, pub u8, pub u32);

/// Adds a seccomp filter to the calling thread.
pub fn load_filter(filter: &[Instruction]) -> Result<(), Errno> {
    let length = filter.len().try_into().map_err(|_| Errno::INVAL)?;
    let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only reads `program` and the `length` instructions that it points to.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    if result == 0 { Ok(()) } else { Err(last_errno()) }
}

pub fn last_errno() -> Errno {
    Errno::from_raw_os_error(nix::errno::Errno::last_raw())
}

/// A `ptrace` request whose data is a number, or a pointer to a `siginfo_t`.
///
/// # Safety
///
/// If `request` writes through `data`, that must point to room for what it writes.
unsafe fn ptrace(request: impl Into<libc::c_long>, thread: i32, data: usize) -> Result<(), Errno> {
    // SAFETY: the address argument is unused, and the caller answers for `data`.
    let result =
        unsafe { libc::syscall(libc::SYS_ptrace, request.into(), libc::c_long::from(thread), 0_usize, data) };
    if result == 0 { Ok(()) } else { Err(last_errno()) }
}

/// Traces a thread and has it stop, until `detach`.
pub fn seize_and_stop(thread: i32) -> Result<(), Errno> {
    // SAFETY: neither request touches this process's memory.
    unsafe { ptrace(libc::PTRACE_SEIZE, thread, 0).and_then(|()| ptrace(libc::PTRACE_INTERRUPT, thread, 0)) }
}

/// Lets a traced thread go on, if it has stopped.
pub fn detach(thread: i32) {
    // SAFETY: all zeros is a valid `siginfo_t`, which is all that the first request writes. The
    // second takes a number.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        if ptrace(libc::PTRACE_GETSIGINFO, thread, (&raw mut info).expose_provenance()).is_ok() {
            // If it stopped on its way to handle a signal, it must still get that.
            let signal = if info.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { info.si_signo };
            let _ = ptrace(libc::PTRACE_DETACH, thread, usize::try_from(signal).unwrap_or(0));
        }
    }
}

/// A child that has ended, which this leaves unreaped.
pub fn first_zombie() -> Option<i32> {
    // SAFETY: all zeros is a valid `siginfo_t`. The kernel writes only into it, and leaves its pid
    // zero unless it describes a child.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        info.si_pid()
    };
    (pid != 0).then_some(pid)
}

/// Unmaps this program's code and constants, much of which only start-up has needed. Whatever is
/// used again comes back from the page cache.
pub fn release_startup_pages() {
    use procfs::process::{MMPermissions, MMapPath, Process};
    let Ok((own, maps)) = Process::myself().and_then(|own| Ok((MMapPath::Path(own.exe()?), own.smaps()?)))
    else {
        return;
    };
    let is_pristine = |map: &&procfs::process::MemoryMap| {
        map.pathname == own
            && !map.perms.contains(MMPermissions::WRITE)
            && map.extension.map.get("Anonymous") == Some(&0)
    };
    for (start, end) in maps.iter().filter(is_pristine).map(|map| map.address) {
        // SAFETY: the mapping is read-only and has no page of its own, so it reads the same afterwards.
        unsafe { libc::syscall(libc::SYS_madvise, start, end - start, libc::MADV_DONTNEED) };
    }
}

/// Returns the allocator's free pages to the kernel, which glibc does not do by itself.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes the allocator's own locks, and gives back only pages that are free.
    unsafe {
        libc::malloc_trim(0);
    }
}
