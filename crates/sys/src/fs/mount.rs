//! The right to mount, and the flags of a mount.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};

/// Whether this process can mount without a user namespace.
pub fn may_mount() -> bool {
    geteuid().is_root()
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Sets and clears `MOUNT_ATTR_*` flags of a mount, and of those below it if `recursive`. The
/// mounts also become private, so that no later host mount appears inside one, writable.
pub fn set_mount_flags(mount: impl AsFd, set: u64, clear: u64, recursive: bool) -> io::Result<()> {
    #[allow(clippy::useless_conversion, reason = "MS_PRIVATE is 32 bits wide on some targets")]
    let attributes = libc::mount_attr {
        attr_set: set,
        attr_clr: clear,
        propagation: libc::MS_PRIVATE.into(),
        userns_fd: 0,
    };
    set_attributes(mount, attributes, recursive)
}

/// Makes a detached mount show its files' owners through the id maps of a user namespace.
pub fn set_idmap(mount: impl AsFd, user_namespace: impl AsFd) -> io::Result<()> {
    let userns_fd = user_namespace.as_fd().as_raw_fd().cast_unsigned().into();
    let attributes =
        libc::mount_attr { attr_set: libc::MOUNT_ATTR_IDMAP, attr_clr: 0, propagation: 0, userns_fd };
    set_attributes(mount, attributes, false)
}

fn set_attributes(mount: impl AsFd, attributes: libc::mount_attr, recursive: bool) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the kernel only reads the two pointers, which outlive the call: a NUL-terminated
    // path, and a `mount_attr` whose true size is passed with it.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_fd().as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size_of::<libc::mount_attr>(),
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
