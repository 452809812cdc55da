//! What `/` is in a sandbox, and the lookups whose answers depend on that. Those of a
//! request block only through `lookup`.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_sys::fs::lookup;
use execd_sys::process::find_on_path;
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use crate::mount_table::rebase;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Root {
    /// The host's own filesystem. Processes outside any sandbox have this root too.
    Host,
    /// An image, which comes with the mounts, as an overlay on `/`. So nothing can be looked up in it
    /// here: init resolves paths once it is mounted, and the daemon reads the accounts from its layers.
    Image,
}

impl Root {
    /// The shell that sessions run: `chosen`, else bash, else sh.
    pub fn find_shell(&self, chosen: Option<&Path>) -> PathBuf {
        let bash = || match self {
            Self::Host => {
                let path = std::env::var_os("PATH").unwrap_or_default();
                let usual = ["/bin", "/usr/bin"].map(PathBuf::from);
                find_on_path("bash", usual.into_iter().chain(std::env::split_paths(&path)))
            }
            Self::Image => None,
        };
        chosen.map(Into::into).or_else(bash).unwrap_or_else(|| "/bin/sh".into())
    }

    /// The entry for `uid` in the user database.
    pub fn account(&self, uid: u32) -> Option<User> {
        match self {
            Self::Host => lookup::may_block().ok().and_then(|()| User::from_uid(uid.into()).ok().flatten()),
            Self::Image => None,
        }
    }

    /// The real path of `home`, if it is a directory that `uid` owns and that not everyone can write.
    /// Service accounts have homes such as `/`, `/tmp` or `/usr/sbin`, which must not be overlaid.
    pub fn usable_home(&self, home: &Path, uid: u32) -> Option<PathBuf> {
        let real = self.canonicalize(home).ok()?;
        let meta = self.metadata(&real).ok()?;
        (meta.is_dir() && meta.uid() == uid && meta.mode() & 0o002 == 0 && real.parent().is_some())
            .then_some(real)
    }

    /// Follows the symlinks in as much of `path` as exists.
    pub(crate) fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        for existing in path.ancestors() {
            match self.canonicalize(existing) {
                Ok(real) => return Ok(rebase(path, existing, &real).expect("an ancestor is a prefix")),
                Err(error) if error.kind() == io::ErrorKind::NotFound && !self.is_symlink(existing) => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }

    pub(crate) fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        match self {
            Self::Host => lookup::metadata(path),
            Self::Image => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        match self {
            Self::Host => lookup::canonicalize(path),
            Self::Image => Ok(path.components().collect()),
        }
    }

    fn is_symlink(&self, path: &Path) -> bool {
        match self {
            Self::Host => lookup::symlink_metadata(path).is_ok_and(|meta| meta.is_symlink()),
            Self::Image => false,
        }
    }
}
