//! Turns a tar entry's name into a path that lies inside the layer and passes through no symlink.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::merged::Merged;
use crate::error::{ImageError, invalid};

const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
/// The most look-ups for one path, which also ends a loop of symlinks.
const MAX_STEPS: usize = 4096;

/// The path from the layer's root, with no `.` and no `..`. It is empty for the root.
pub fn clean(name: &[u8]) -> Result<PathBuf, ImageError> {
    let mut path = PathBuf::new();
    for part in name.split(|byte| *byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." if path.pop() => {}
            b".." => invalid!("{:?} climbs out of the layer", OsStr::from_bytes(name)),
            _ => push(&mut path, OsStr::from_bytes(part))?,
        }
    }
    Ok(path)
}

fn push(path: &mut PathBuf, name: &OsStr) -> Result<(), ImageError> {
    if name.as_bytes().contains(&0) {
        invalid!("a name has a NUL byte");
    }
    path.push(name);
    if name.len() > MAX_NAME_BYTES || path.as_os_str().len() > MAX_PATH_BYTES {
        invalid!("a name is longer than {MAX_NAME_BYTES} bytes, or a path than {MAX_PATH_BYTES}");
    }
    Ok(())
}

/// Follows the symlinks in `path` as a process would whose root is `root`. The result need not exist.
pub fn resolve(root: &Merged, path: &Path) -> Result<PathBuf, ImageError> {
    let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let mut resolved = PathBuf::new();
    let mut here = root.clone();
    let mut steps = 0;
    while let Some(name) = pending.pop() {
        steps += 1;
        if steps > MAX_STEPS {
            invalid!("{path:?} passes through too many symlinks");
        }
        if name == ".." {
            resolved.pop();
            steps += resolved.iter().count();
            here = root.descend(&resolved)?;
            continue;
        }
        push(&mut resolved, &name)?;
        let Some(symlink) = here.find(&name)?.filter(|found| found.meta.kind.is_symlink()) else {
            here = here.child(&name)?;
            continue;
        };
        resolved.pop();
        let target = symlink.parent.read_link(&name)?;
        if target.starts_with(b"/") {
            resolved.clear();
            here = root.clone();
        }
        let parts = target.rsplit(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."));
        pending.extend(parts.map(|part| OsStr::from_bytes(part).into()));
    }
    Ok(resolved)
}
