//! Building blocks over the fd-based mount calls. A mount is made detached, then placed.
//! See <https://docs.kernel.org/filesystems/overlayfs.html>.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::{fs, io};

use execd_layers::Markers;
use execd_sys::fd::fd_path;
use execd_sys::fs::set_mount_flags;
use execd_sys::{Failure, IoContext};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstat, fstatvfs, openat2};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags, fsconfig_create, fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fsmount,
    fsopen, fspick, move_mount, open_tree, unmount,
};
use rustix::process::chdir;

/// What a copy of one of the host's mounts gets on top of its own flags.
pub fn bind_flags(allows_setuid: bool) -> u64 {
    libc::MOUNT_ATTR_NODEV | if allows_setuid { 0 } else { libc::MOUNT_ATTR_NOSUID }
}

/// Lets setuid programs and file capabilities work on a mount that init has made.
pub fn allow_setuid(mount: impl AsFd) -> io::Result<()> {
    set_mount_flags(mount, 0, libc::MOUNT_ATTR_NOSUID, false)
}

/// `fsconfig` takes 255 bytes for an option, which hold this many fd numbers below 1000.
pub const MAX_SHORT_LOWERS: usize = 63;
/// A mount point that can never be a workspace.
const STAGING: &str = "/proc/sys";
/// For a refusal that the kernel explains only in its own log, as it does all before Linux 6.5.
const UNEXPLAINED: &str = "`dmesg` has the kernel's reason; usually the directory is case-insensitive or \
    lies on two overlays already, or upper_root is on NFS or on ZFS before 2.2";

/// Opens a path that was resolved earlier. A symlink in it now means that someone swapped it.
pub fn open_exact(path: &Path) -> Result<OwnedFd, Errno> {
    openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode).is_dir())
}

/// A detached copy of what is mounted at `source`, with its flags unchanged.
pub fn clone_tree(source: impl AsFd, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(open_tree(source, "", flags)?)
}

/// A detached copy of `path`, without setuid programs or devices.
pub fn bind(path: &Path, writable: bool, recursive: bool) -> io::Result<OwnedFd> {
    bind_with(bind_flags(false), path, writable, recursive)
}

/// As `bind`, with these `bind_flags`.
pub fn bind_with(flags: u64, path: &Path, writable: bool, recursive: bool) -> io::Result<OwnedFd> {
    let tree = clone_tree(open_exact(path)?, recursive)?;
    set_mount_flags(&tree, flags | if writable { 0 } else { libc::MOUNT_ATTR_RDONLY }, 0, recursive)?;
    Ok(tree)
}

pub fn set_read_only(mount: impl AsFd, recursive: bool) -> io::Result<()> {
    set_mount_flags(mount, libc::MOUNT_ATTR_RDONLY, 0, recursive)
}

pub fn new_filesystem(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    let set = |(key, value): &(&str, &str)| {
        if value.is_empty() {
            fsconfig_set_flag(&context, *key)
        } else {
            fsconfig_set_string(&context, *key, *value)
        }
    };
    let created =
        [("source", kind)].iter().chain(options).try_for_each(set).and_then(|()| fsconfig_create(&context));
    created.map_err(|errno| with_kernel_message(errno, &context))?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Adds the last error that the kernel has logged on this filesystem context, if there is one.
fn with_kernel_message(errno: Errno, context: &OwnedFd) -> io::Error {
    let mut buffer = [0; 1024];
    let mut last = None;
    while let Ok(length @ 1..) = rustix::io::read(context, &mut buffer) {
        if let Some(message) = buffer[..length].strip_prefix(b"e ") {
            last = Some(String::from_utf8_lossy(message).trim().to_owned());
        }
    }
    last.map_or_else(|| errno.into(), |message| with_cause(&errno.into(), &message))
}

fn with_cause(error: &io::Error, cause: &str) -> io::Error {
    Failure { message: format!("{error}: {cause}"), ..error.into() }.into()
}

/// A `max_bytes` of 0 leaves the size to the kernel.
pub fn tmpfs(mode: &str, max_bytes: u64) -> io::Result<OwnedFd> {
    let size = if max_bytes == 0 { "50%".into() } else { max_bytes.min(1 << 60).to_string() };
    new_filesystem("tmpfs", &[("mode", mode), ("size", &size)]).context("mount a tmpfs")
}

/// An overlay on `lowers`, newest first, whose `upper` and `work` directories lie in `layer`. Paths
/// go to the kernel as fds, so no character in them can be taken for an option. This may
/// change the current directory. With more than `MAX_SHORT_LOWERS`, call it only in a namespace that
/// nothing else uses.
pub fn overlay(lowers: &[OwnedFd], layer: &OwnedFd) -> io::Result<OwnedFd> {
    // Without this, unmounting syncs the whole filesystem under the layer.
    overlay_with(lowers, layer, &[("volatile", "")])
}

fn overlay_with(lowers: &[OwnedFd], layer: &OwnedFd, more_options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    // An option has little room, so the names are as short as can be.
    chdir("/proc/self/fd")?;
    let lower = lowers.iter().map(|lower| lower.as_raw_fd().to_string()).collect::<Vec<_>>().join(":");
    let upper = fd_path(layer).join(execd_layers::UPPER);
    let work = fd_path(layer).join(execd_layers::WORK);
    let options = [
        ("lowerdir", &*lower),
        ("upperdir", &*upper.to_string_lossy()),
        ("workdir", &*work.to_string_lossy()),
        // Diff and commit rely on each changed file being whole, under its own name.
        ("index", "off"),
        ("metacopy", "off"),
        // Some kernels turn it on by default, and it forbids any change to the workspace underneath.
        ("xino", "off"),
        // Redirects let a lower directory be renamed; the kernel allows them only to real root.
        match Markers::of_this_daemon() {
            Markers::Trusted => ("redirect_dir", "on"),
            Markers::User => ("userxattr", ""),
        },
    ];
    let options = [&options, more_options].concat();
    let attempt = || match lowers.len() {
        ..=MAX_SHORT_LOWERS => new_filesystem("overlay", &options),
        _ => overlay_with_long_options(&options),
    };
    let mount = match attempt() {
        // After a failed write to its disk, the kernel mounts no volatile overlay until a sync has reported that.
        Err(error) if Failure::from(&error).errno == Some(libc::EIO) => {
            let _ = rustix::fs::syncfs(fs::File::open(fd_path(layer))?);
            attempt()
        }
        outcome => outcome,
    };
    let mount = mount.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::INVAL) => with_cause(&error, UNEXPLAINED),
        _ => error,
    })?;
    // The kernel falls back to a read-only mount if it cannot make its work directory.
    if fstatvfs(&mount)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(io::Error::other("its work directory cannot be made; the disk may be full"));
    }
    Ok(mount)
}

/// mount(2) takes a page of options on every kernel, but cannot make a detached mount.
fn overlay_with_long_options(options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let option =
        |(key, value): &(&str, &str)| if value.is_empty() { (*key).into() } else { format!("{key}={value}") };
    let options = CString::new(options.iter().map(option).collect::<Vec<String>>().join(","))?;
    rustix::mount::mount("overlay", STAGING, "overlay", MountFlags::NOSUID | MountFlags::NODEV, &*options)?;
    let detached = clone_tree(open_exact(Path::new(STAGING))?, false);
    unmount(STAGING, UnmountFlags::DETACH)?;
    detached
}

/// True before Linux 6.15, whose overlays take no detached mount as a layer.
pub fn layers_must_be_attached() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    version.as_slice() < [6, 15].as_slice()
}

/// An overlay whose changes go to `memory`, a detached and empty tmpfs. If
/// `layers_must_be_attached`, call it only in a namespace that nothing else uses.
pub fn overlay_in_memory(lowers: &[OwnedFd], memory: OwnedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    execd_layers::init_memory_layer(&fd_path(&memory), &fd_path(&lowers[0]))?;
    // A tmpfs has nothing to sync, and `volatile` would make three more files in it.
    let mount = || overlay_with(lowers, &memory, &[]);
    if !layers_must_be_attached() {
        return Ok((mount()?, memory));
    }
    place_on(&memory, open_exact(Path::new(STAGING))?)?;
    let merged = mount();
    detach(&memory)?;
    Ok((merged?, memory))
}

/// Sets one flag of a mounted filesystem, or none, which still drops its unused cached names.
pub fn reconfigure(mount: impl AsFd, flag: Option<&str>) -> Result<(), Errno> {
    let context = fspick(mount, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    flag.map_or(Ok(()), |flag| fsconfig_set_flag(&context, flag))?;
    fsconfig_reconfigure(&context)
}

pub fn place_on(tree: impl AsFd, point: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", point, "", flags)?)
}

/// Mounts `tree` at `target`, making the mount point if a private directory hides it.
pub fn place(tree: &OwnedFd, target: &Path) -> io::Result<()> {
    let point = match open_exact(target) {
        Err(Errno::NOENT) => {
            if is_directory(tree)? {
                make_directories(target)?;
            } else {
                make_directories(target.parent().unwrap_or(target))?;
                fs::File::create_new(target)?;
            }
            open_exact(target)
        }
        opened => opened,
    };
    place_on(tree, point?)
}

/// Like `mkdir -p`, with mode 0755 whatever the umask.
pub fn make_directories(path: &Path) -> io::Result<()> {
    let umask = rustix::process::umask(Mode::empty());
    let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(path);
    rustix::process::umask(umask);
    made
}

pub fn detach(mount: &OwnedFd) -> io::Result<()> {
    Ok(unmount(fd_path(mount), UnmountFlags::DETACH)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_mount_gives_the_kernels_reason() {
        let error = new_filesystem("tmpfs", &[("size", "many")]).unwrap_err();
        assert!(error.to_string().contains("Bad value for 'size'"), "THIS TEST NEEDS ROOT, and got: {error}");
        assert_eq!(Failure::from(&error).errno, Some(libc::EINVAL));
    }
}
