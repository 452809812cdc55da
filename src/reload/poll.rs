//! Waits for a file to change by looking at it, where inotify cannot say.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(1);
/// The magic numbers of filesystems that other machines change, of which inotify reports nothing:
/// NFS, CIFS, SMB2, Ceph, 9p and FUSE. WSL's drives are 9p, and virtiofs is FUSE.
const REMOTE_FILESYSTEMS: [u32; 6] =
    [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x0102_1997, 0x6573_5546];

/// Inode, size and ctime.
type Stamp = (u64, u64, i64, i64);

pub struct Poller {
    files: Vec<PathBuf>,
    reported: Vec<Option<Stamp>>,
}

pub fn is_remote(file: &Path) -> bool {
    let filesystem = file.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    filesystem
        .and_then(|found| found.f_type.try_into().ok())
        .is_some_and(|kind| REMOTE_FILESYSTEMS.contains(&kind))
}

impl Poller {
    pub fn new(files: Vec<PathBuf>) -> Self {
        Self { reported: stamps(&files), files }
    }

    /// Returns when a file has changed and then stayed the same for an interval, and so is likely whole.
    pub fn wait(&mut self) {
        let mut before = self.reported.clone();
        loop {
            std::thread::sleep(INTERVAL);
            let now = stamps(&self.files);
            if now == before && now != self.reported {
                self.reported = now;
                return;
            }
            before = now;
        }
    }
}

fn stamps(files: &[PathBuf]) -> Vec<Option<Stamp>> {
    // Opening a file makes NFS ask the server, where `stat` may answer from a cache.
    let stamp = |path| {
        let meta = File::open(path).ok()?.metadata().ok()?;
        Some((meta.ino(), meta.size(), meta.ctime(), meta.ctime_nsec()))
    };
    files.iter().map(stamp).collect()
}
