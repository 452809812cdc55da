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

/// A path that names exactly the file behind `fd`, for calls that take no fd.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Lets this process use as many fds as it may. Returns the soft limit that it started
/// with, which workloads get back: programs that call `select` break above 1024.
pub fn raise_fd_limit() -> Option<u64> {
    static ORIGINAL: OnceLock<Option<u64>> = OnceLock::new();
    *ORIGINAL.get_or_init(|| {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        limit.current
    })
}

/// Takes ownership of every inherited fd above standard error. A second call finds none.
pub fn inherited_fds() -> io::Result<Vec<OwnedFd>> {
    let names: Vec<_> =
        std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name()).collect();
    let numbers = names.iter().filter_map(|name| name.to_str()?.parse().ok());
    // SAFETY: this only reads flags, and fails for a closed number such as the listing's own.
    let lacks_cloexec = |number: RawFd| unsafe { libc::fcntl(number, libc::F_GETFD) } == 0;
    let adopt = |number| {
        // SAFETY: the fd is open and has no owner, since every fd that this program opens or adopts
        // has CLOEXEC.
        let fd = unsafe { OwnedFd::from_raw_fd(number) };
        fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
        Ok(fd)
    };
    numbers.filter(|number| *number > 2 && lacks_cloexec(*number)).map(adopt).collect()
}

/// Has the runtime report when `fd` is ready.
pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    #[allow(unsafe_code)]
    // SAFETY: the `AsyncFd` owns the fd, so that stays open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
