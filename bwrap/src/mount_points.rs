//! The directory under an image's layers that holds the points on which init mounts its fixtures. An
//! image need not have them, and making them in a session's own layer would put them in its diff.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use execd_sys::IoContext;
use execd_sys::fs::lookup;

/// Parents come first.
const DIRECTORIES: [(&str, u32); 10] = [
    ("", 0o755),
    ("dev", 0o755),
    ("etc", 0o755),
    ("proc", 0o555),
    ("run", 0o755),
    ("run/execd", 0o755),
    ("run/execd/in", 0o755),
    ("run/execd/out", 0o755),
    ("sys", 0o555),
    // Nothing is mounted here, but a shell needs it for here-documents.
    ("tmp", 0o1777),
];
const FILES: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];

/// The paths in an image whose own content a session does not see, relative to its root.
pub(crate) fn covered() -> impl Iterator<Item = &'static str> {
    ["dev", "proc", "run/execd", "sys"].into_iter().chain(FILES)
}

pub struct MountPoints {
    directory: PathBuf,
    is_made: AtomicBool,
}

impl MountPoints {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, is_made: false.into() }
    }

    /// It is made on first use, so that a full disk cannot keep the daemon from starting.
    /// This blocks only through `lookup`.
    pub fn directory(&self) -> io::Result<&Path> {
        if !self.is_made.load(Ordering::Acquire) {
            lookup::may_block()?;
            make_missing(&self.directory)?;
            self.is_made.store(true, Ordering::Release);
        }
        Ok(&self.directory)
    }
}

fn make_missing(directory: &Path) -> io::Result<()> {
    let unless_present = |made: io::Result<()>| match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    };
    let make = || {
        for (name, mode) in DIRECTORIES {
            unless_present(fs::create_dir(directory.join(name)))?;
            fs::set_permissions(directory.join(name), Permissions::from_mode(mode))?;
        }
        for name in FILES {
            unless_present(fs::File::create_new(directory.join(name)).map(drop))?;
        }
        // Container engines supply this link, and older `df` and `mount` read it.
        unless_present(symlink("/proc/mounts", directory.join("etc/mtab")))
    };
    make().context(format_args!("make the mount points in {directory:?}"))
}
