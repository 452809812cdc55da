//! Helpers for file descriptors: their paths, their limit, and those that a process inherits.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A path that names exactly the file behind `fd`, for calls that take no descriptor.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Lets this process use as many descriptors as it may. Returns the soft limit that it started
/// with, which workloads get back: programs that call `select` break above 1024.
pub fn raise_fd_limit() -> Option<u64> {
    static ORIGINAL: OnceLock<Option<u64>> = OnceLock::new();
    *ORIGINAL.get_or_init(|| {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        limit.current
    })
}

/// Lists the descriptors above standard error that are open now.
fn open_fds() -> io::Result<Vec<RawFd>> {
    let names: Vec<_> = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path()).collect();
    // The listing's own descriptor is closed by now, so its link is gone.
    let open = names.iter().filter(|path| path.is_symlink());
    Ok(open.filter_map(|path| path.file_name()?.to_str()?.parse().ok()).filter(|fd| *fd > 2).collect())
}

/// Takes ownership of every inherited descriptor above standard error.
///
/// # Safety
///
/// Nothing in this process may own a descriptor yet.
pub unsafe fn inherited_fds() -> io::Result<Vec<OwnedFd>> {
    let adopt = |number| {
        // SAFETY: the descriptor is open, and by the caller's promise it has no other owner.
        let fd = unsafe { OwnedFd::from_raw_fd(number) };
        fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
        Ok(fd)
    };
    open_fds()?.into_iter().map(adopt).collect()
}

/// Has the runtime report when `fd` is ready.
pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    #[allow(unsafe_code)]
    // SAFETY: the `AsyncFd` owns the descriptor, so that stays open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
