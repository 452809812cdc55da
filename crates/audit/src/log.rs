//! The audit file and its backups.
//!
//! A session's mask follows a file through a rename, but would not cover a new one. So all the
//! files exist from the start, and rotation only empties the oldest and exchanges their names.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_sys::IoContext;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::BACKUPS;

const MAX_FILE_BYTES: u64 = 100 << 20;
const MAX_BACKUP_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct AuditLog {
    /// Newest first.
    files: [PathBuf; BACKUPS + 1],
}

impl AuditLog {
    pub fn create(file: &Path) -> io::Result<Self> {
        let log = Self { files: crate::files(file) };
        let current = open(file)?;
        log.expire()?;
        // A crash may have cut the last line short, and the next must not be glued to it.
        let mut last = [b'\n'];
        rustix::io::pread(&current, &mut last, current.metadata()?.len().saturating_sub(1))?;
        if last != [b'\n'] {
            log.append(b"\n")?;
        }
        Ok(log)
    }

    /// Writes all of `lines` or none. Opening the file each time lets an operator move it away.
    pub fn append(&self, lines: &[u8]) -> io::Result<()> {
        let path = &self.files[0];
        let mut file = open(path)?;
        let mut length = file.metadata()?.len();
        if length + lines.len() as u64 > MAX_FILE_BYTES {
            self.rotate().context(format_args!("rotate {path:?}"))?;
            file = open(path)?;
            length = 0;
        }
        let written = file.write_all(lines).inspect_err(|_| _ = file.set_len(length));
        written.context(format_args!("write to {path:?}"))
    }

    fn rotate(&self) -> io::Result<()> {
        self.expire()?;
        open(&self.files[BACKUPS])?.set_len(0)?;
        self.files.windows(2).rev().try_for_each(|pair| exchange(&pair[0], &pair[1]))
    }

    /// Empties the backups that are too old, and creates those that are missing.
    pub fn expire(&self) -> io::Result<()> {
        for path in &self.files[1..] {
            let backup = open(path)?;
            if backup.metadata()?.modified()?.elapsed().is_ok_and(|age| age > MAX_BACKUP_AGE) {
                backup.set_len(0).context(format_args!("empty {path:?}"))?;
            }
        }
        Ok(())
    }
}

/// These files get truncated, so a symlink or a device in their place is refused.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let opened = match fs::symlink_metadata(path) {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(_) => options.open(path),
        Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| options.open(path)),
    };
    opened.context(format_args!("open the audit file {path:?}"))
}

fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    match renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE) {
        // Network filesystems cannot do it in one step.
        Err(Errno::INVAL) => {
            let spare = one.with_added_extension("rotating");
            fs::rename(other, &spare)?;
            fs::rename(one, other)?;
            fs::rename(&spare, one)
        }
        exchanged => Ok(exchanged?),
    }
}
