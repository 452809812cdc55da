//! Finds and makes paths in an image that is init's root.
//!
//! The host's mounts are gone by then, so a symlink can lead only to the image itself or to what init
//! has mounted. Symlinks are followed here, by their text, because the kernel would also follow those
//! in `/proc`, which lead to init's fds.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use execd_sys::Failure;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use crate::config::RUNTIME_DIR;
use crate::init::mounting::{is_directory, make_directories, place_on};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

/// An error that lies in the image or the request. See [`crate::is_path_conflict`].
pub fn conflict(message: String) -> io::Error {
    Failure { message, errno: Some(libc::ELOOP) }.into()
}

/// Follows the symlinks in as much of `path` as exists.
fn follow(path: &Path) -> io::Result<PathBuf> {
    let names_of = |path: &Path| -> Vec<OsString> {
        let names =
            path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
        names.rev().map(|part| part.as_os_str().into()).collect()
    };
    let mut real = PathBuf::from("/");
    let mut names = names_of(path);
    let mut symlinks = 0;
    while let Some(name) = names.pop() {
        if name == ".." {
            real.pop();
            continue;
        }
        real.push(name);
        if real == Path::new("/proc") {
            return Err(conflict("the image has a symlink on the way that leads into /proc".into()));
        }
        let target = match fs::read_link(&real) {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::INVAL | Errno::NOENT)) => {
                continue;
            }
            read => read?,
        };
        symlinks += 1;
        if symlinks > MAX_SYMLINKS {
            return Err(Errno::LOOP.into());
        }
        real.pop();
        if target.is_absolute() {
            real = "/".into();
        }
        names.extend(names_of(&target));
    }
    Ok(real)
}

/// The real path of `path`, which must neither cover the sandbox's own mounts nor lie in them.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let real = follow(path)?;
    let is_reserved = ["/sys", "/dev", RUNTIME_DIR].iter().any(|reserved| real.starts_with(reserved));
    if is_reserved && !real.starts_with("/dev/shm") || Path::new(RUNTIME_DIR).starts_with(&real) {
        return Err(conflict(format!("in the image it leads to {real:?}, which the sandbox needs")));
    }
    Ok(real)
}

/// `path` with the symlinks above its last name followed.
pub fn resolve_parent(path: &Path) -> io::Result<PathBuf> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
    Ok(follow(parent)?.join(name))
}

/// Mounts `tree` at `path`, whose parents are no symlinks, and makes the mount point if it is missing.
/// A file may cover a symlink, which `/etc/resolv.conf` often is.
pub fn place(tree: &OwnedFd, path: &Path) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let open = || openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    let needs_directory = is_directory(tree)?;
    let point = match open() {
        Err(Errno::NOENT) if needs_directory => make_directories(path).and_then(|()| Ok(open()?))?,
        Err(Errno::NOENT) => {
            make_directories(path.parent().unwrap_or(path))?;
            fs::File::create_new(path)?;
            open()?
        }
        opened => opened?,
    };
    if is_directory(&point)? != needs_directory {
        let kind = if needs_directory { "no directory" } else { "a directory" };
        return Err(conflict(format!("in the image, {path:?} is {kind}")));
    }
    place_on(tree, point)
}
