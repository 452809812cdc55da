//! Extended attributes, which include access control lists.
//!
//! The `f*xattr` calls refuse an `O_PATH` fd with `EBADF`, so such a file is reached through `/proc`.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use crate::fd::fd_path;

/// The kernel's limit on an attribute's value, and on the list of names.
const MAX_BYTES: usize = 64 << 10;

/// Tries a small buffer first, because the kernel allocates as much as it is offered.
fn read(fill: impl Fn(&mut Vec<u8>) -> Result<usize>) -> Result<Vec<u8>> {
    let mut buffer = Vec::with_capacity(256);
    match fill(&mut buffer) {
        Err(Errno::RANGE) => {
            buffer.reserve_exact(MAX_BYTES);
            fill(&mut buffer)?
        }
        filled => filled?,
    };
    buffer.shrink_to_fit();
    Ok(buffer)
}

/// The names of a file's attributes, sorted. A filesystem that has no attributes gives none.
pub fn names(file: impl AsFd) -> Result<Vec<OsString>> {
    let listed = read(|buffer| match fs::flistxattr(&file, spare_capacity(buffer)) {
        Err(Errno::BADF) => fs::listxattr(fd_path(&file), spare_capacity(buffer)),
        outcome => outcome,
    });
    let list = match listed {
        Err(Errno::NOTSUP) => Vec::new(),
        list => list?,
    };
    let names = list.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let mut names: Vec<OsString> = names.map(|name| OsStr::from_bytes(name).into()).collect();
    names.sort();
    Ok(names)
}

pub fn value(file: impl AsFd, name: &OsStr) -> Result<Vec<u8>> {
    read(|buffer| match fs::fgetxattr(&file, name, spare_capacity(buffer)) {
        Err(Errno::BADF) => fs::getxattr(fd_path(&file), name, spare_capacity(buffer)),
        outcome => outcome,
    })
}

/// Gives `file` these attributes, which are sorted by name. `on_error` decides whether a failure to
/// set one ends the work.
pub fn set_all(
    file: impl AsFd,
    xattrs: impl DoubleEndedIterator<Item = (impl AsRef<OsStr>, impl AsRef<[u8]>)>,
    mut on_error: impl FnMut(&OsStr, Errno) -> Result<()>,
) -> Result<()> {
    // In reverse, so that `user.*` comes before an access control list, which can forbid writing.
    for (name, value) in xattrs.rev() {
        let name = name.as_ref();
        let value = value.as_ref();
        match fs::fsetxattr(&file, name, value, XattrFlags::empty()) {
            Err(Errno::BADF) => fs::setxattr(fd_path(&file), name, value, XattrFlags::empty()),
            outcome => outcome,
        }
        .or_else(|errno| on_error(name, errno))?;
    }
    Ok(())
}
