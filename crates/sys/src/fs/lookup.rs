//! Look-ups of paths that can be confined to the kernel's caches, so that the async runtime may make them.
//!
//! Handing a runtime thread's tasks to another takes longer than the look-ups of a whole request. So such
//! work is first tried inside [`without_blocking`]. Anywhere else, these functions block as those of `std` do.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use crate::fd::fd_path;

/// The mount points under which even a cached look-up may wait for a server, or give what that has outdated.
pub type RemoteMounts = BTreeSet<OsString>;

struct Attempt {
    remote_mounts: Arc<RemoteMounts>,
    has_failed: bool,
}

thread_local! {
    static ATTEMPT: RefCell<Option<Attempt>> = const { RefCell::new(None) };
}

/// Ends the attempt after a panic too.
struct EndOnDrop;

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        ATTEMPT.set(None);
    }
}

/// The result of `work`, unless it would have had to block. It has then met errors that were not real, so it
/// must store nothing.
pub fn without_blocking<T>(remote_mounts: Arc<RemoteMounts>, work: impl FnOnce() -> T) -> Option<T> {
    ATTEMPT.set(Some(Attempt { remote_mounts, has_failed: false }));
    let _end = EndOnDrop;
    let result = work();
    ATTEMPT.take().filter(|attempt| !attempt.has_failed).map(|_| result)
}

/// Comes before any other step that may block. Inside `without_blocking` it fails, and that with it.
pub fn may_block() -> Result<(), Errno> {
    ATTEMPT.with_borrow_mut(|attempt| match attempt {
        Some(attempt) => {
            attempt.has_failed = true;
            Err(Errno::AGAIN)
        }
        None => Ok(()),
    })
}

fn is_attempting() -> bool {
    ATTEMPT.with_borrow(Option::is_some)
}

/// An `O_PATH` fd.
pub fn open(parent: impl AsFd, path: &Path, flags: OFlags, resolve: ResolveFlags) -> Result<OwnedFd, Errno> {
    let open =
        |resolve| openat2(&parent, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
    if is_known_local(path) {
        match open(resolve | ResolveFlags::CACHED | ResolveFlags::NO_SYMLINKS) {
            found @ (Ok(_) | Err(Errno::NOENT)) => return found,
            Err(Errno::LOOP) => {
                if let Ok(found) = open(resolve | ResolveFlags::CACHED)
                    && fs::read_link(fd_path(&found)).is_ok_and(|real| is_known_local(&real))
                {
                    return Ok(found);
                }
            }
            Err(_) => {}
        }
    }
    may_block()?;
    open(resolve)
}

/// Whether this is inside `without_blocking`, and `path` lies under no remote mount unless it has a symlink.
fn is_known_local(path: &Path) -> bool {
    let is_local = |attempt: &Attempt| {
        let normal: PathBuf = path.components().collect();
        path.is_absolute()
            && path.components().all(|part| part != Component::ParentDir)
            && !normal.ancestors().any(|point| attempt.remote_mounts.contains(point.as_os_str()))
    };
    ATTEMPT.with_borrow(|attempt| attempt.as_ref().is_some_and(is_local))
}

pub fn metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    if !is_attempting() {
        return fs::metadata(path);
    }
    File::from(open(CWD, path.as_ref(), OFlags::empty(), ResolveFlags::empty())?).metadata()
}

pub fn symlink_metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    if !is_attempting() {
        return fs::symlink_metadata(path);
    }
    File::from(open(CWD, path.as_ref(), OFlags::NOFOLLOW, ResolveFlags::empty())?).metadata()
}

/// Without blocking, this works only for a path that is real already.
pub fn canonicalize(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    let path = path.as_ref();
    if is_attempting() {
        open(CWD, path, OFlags::empty(), ResolveFlags::NO_SYMLINKS)?;
        return Ok(path.components().collect());
    }
    fs::canonicalize(path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    fn remote() -> Arc<RemoteMounts> {
        Arc::new(["/dev".into()].into())
    }

    #[test]
    fn a_cached_path_gives_what_a_blocking_look_up_gives() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        fs::create_dir(top.join("real")).unwrap();
        symlink("real", top.join("link")).unwrap();
        let look = || {
            let link = symlink_metadata(top.join("link")).unwrap();
            (
                canonicalize(top.join("./real/")).unwrap(),
                metadata(top.join("real")).unwrap().ino(),
                link.is_symlink(),
            )
        };
        let expected = (top.join("real"), fs::metadata(top.join("real")).unwrap().ino(), true);
        assert_eq!(look(), expected);
        assert_eq!(without_blocking(remote(), look), Some(expected));
    }

    #[test]
    fn a_look_up_that_the_caches_cannot_answer_fails_the_attempt_even_if_its_error_is_ignored() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        symlink(".", top.join("link")).unwrap();
        symlink("/dev/null", top.join("null")).unwrap();
        let attempt = |work: &dyn Fn() -> bool| without_blocking(remote(), work);
        assert_eq!(attempt(&|| metadata(top.join("never-looked-up")).is_ok()), None);
        assert_eq!(attempt(&|| canonicalize(top.join("link")).is_ok()), None);
        assert_eq!(attempt(&|| canonicalize(top.join("..")).is_ok()), None);
        for remote in [PathBuf::from("//dev/./null"), top.join("null")] {
            metadata(&remote).unwrap();
            assert_eq!(attempt(&|| metadata(&remote).is_ok()), None, "{remote:?}");
        }
        assert_eq!(attempt(&|| may_block().is_ok()), None);
        assert_eq!(canonicalize(top.join("link")).unwrap(), top);
    }

    #[test]
    fn a_panic_ends_the_attempt() {
        std::panic::catch_unwind(|| without_blocking(remote(), || panic!("asked to panic"))).unwrap_err();
        assert_eq!(may_block(), Ok(()));
    }
}
