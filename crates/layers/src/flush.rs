//! Gets many files and directories of one filesystem onto its disk.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Advice, fadvise, fsync, syncfs};
use rustix::io::Errno;

/// Up to this many are flushed one by one. More are cheaper to flush with their filesystem.
const FEW: usize = 128;

#[derive(Default)]
pub struct Flush(Vec<OwnedFd>);

impl Flush {
    pub fn add(&mut self, file: impl AsFd) -> io::Result<()> {
        if self.0.len() <= FEW {
            // This starts the writing, so that the files share one wait.
            let _ = fadvise(&file, 0, None, Advice::DontNeed);
            self.0.push(file.as_fd().try_clone_to_owned()?);
        }
        Ok(())
    }

    /// Whether the whole filesystem will be flushed, so that nothing more need be added.
    pub fn has_many(&self) -> bool {
        self.0.len() > FEW
    }

    pub fn finish(self) -> io::Result<()> {
        if self.has_many() { Ok(syncfs(&self.0[0])?) } else { self.0.iter().try_for_each(flush) }
    }
}

/// Some filesystems cannot flush a directory, and have no need to.
pub fn flush(file: impl AsFd) -> io::Result<()> {
    match fsync(file) {
        Err(Errno::INVAL | Errno::NOTSUP) => Ok(()),
        outcome => Ok(outcome?),
    }
}
