//! Creates one entry in an open directory, and gives it its owner, mode, attributes and time.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use execd_layers::{Attributes, Time};
use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::{Times, set_times, xattr};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::owners::Owners;
use crate::error::{ImageError, invalid};

/// An overlay would obey the first two, and the others belong to the machine that built the image.
const IGNORED_XATTRS: [&[u8]; 4] =
    [b"trusted.overlay.", b"user.overlay.", b"security.selinux", b"system.nfs4_acl"];

/// What lies in an entry that is no directory.
pub enum Content<'a> {
    File(&'a mut dyn BufRead),
    Symlink(&'a [u8]),
    Fifo,
}

/// Fails with `EEXIST`, before it reads any content, if the name is taken.
pub fn leaf(
    parent: impl AsFd,
    name: &OsStr,
    content: &mut Content,
    attributes: &Attributes,
    mtime: Time,
    owners: Owners,
) -> Result<(), ImageError> {
    let private = Mode::RUSR | Mode::WUSR;
    match content {
        Content::File(source) => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(fs::openat(parent, name, flags, private)?);
            while let chunk @ [_, ..] = source.fill_buf().map_err(ImageError::Source)? {
                let length = chunk.len();
                file.write_all(chunk)?;
                source.consume(length);
            }
            return finish(&file, attributes, mtime, owners);
        }
        Content::Symlink(target) if target.is_empty() || target.len() > 4095 || target.contains(&0) => {
            invalid!("the symlink's target is empty, too long, or has a NUL byte")
        }
        Content::Symlink(target) => fs::symlinkat(OsStr::from_bytes(target), &parent, name)?,
        Content::Fifo => fs::mknodat(&parent, name, FileType::Fifo, private, 0)?,
    }
    // Opening these for real would follow the link, or block.
    let path_fd =
        fs::openat(&parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    let mode = set_owner_and_xattrs(&path_fd, attributes, owners)?;
    if matches!(content, Content::Fifo) {
        fs::chmod(fd_path(&path_fd), mode)?;
    }
    Ok(fs::utimensat(parent, name, &Times { atime: mtime, mtime }.into(), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// For a file or a directory whose content is complete.
pub fn finish(
    file: impl AsFd,
    attributes: &Attributes,
    mtime: Time,
    owners: Owners,
) -> Result<(), ImageError> {
    // In this order: a change of owner clears capabilities and setuid bits, and a mode can forbid attributes.
    let mode = set_owner_and_xattrs(&file, attributes, owners)?;
    fs::fchmod(&file, mode)?;
    Ok(set_times(file, Times { atime: mtime, mtime })?)
}

/// Returns the mode that goes with that owner.
fn set_owner_and_xattrs(
    file: impl AsFd,
    attributes: &Attributes,
    owners: Owners,
) -> Result<Mode, ImageError> {
    let (ids, mode) = owners.choose(attributes);
    if let Some((uid, gid)) = ids {
        fs::chownat(&file, c"", Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::EMPTY_PATH)
            .context(format_args!("give it the owner {uid}:{gid}"))?;
    }
    let is_kept = |name: &OsStr| !IGNORED_XATTRS.iter().any(|prefix| name.as_bytes().starts_with(prefix));
    let kept = attributes.xattrs.iter().filter(|(name, _)| is_kept(name)).map(|(name, value)| (name, value));
    // As with Docker, an attribute that the filesystem, the kind of file or the daemon's rights rule out is left out.
    let on_error = |_: &OsStr, errno| match errno {
        Errno::NOTSUP | Errno::PERM => Ok(()),
        _ => Err(errno),
    };
    match xattr::set_all(file, kept, on_error) {
        Err(errno @ (Errno::INVAL | Errno::RANGE | Errno::TOOBIG)) => {
            invalid!("an extended attribute is malformed or too large: {errno}")
        }
        outcome => outcome.context("set its extended attributes")?,
    }
    Ok(Mode::from_raw_mode(mode))
}
